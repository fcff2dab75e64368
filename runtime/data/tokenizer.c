#include "runtime/data/tokenizer.h"

#include <inttypes.h>

#include "runtime/data/sentencepiece.h"

/* ByT5 has padding, the end and an unknown, then the bytes, then its sentinels. */
enum { FIRST_BYTE = 3, BYTE_IDS = FIRST_BYTE + 256, T5_SENTINELS = 100, BYT5_SENTINELS = 125 };

static const char *describe(sbp_arena *arena, const char *class, int64_t added_sentinels)
{
    return sbp_print(arena, "{\"tokenizer_class\": \"%s\", \"extra_ids\": %" PRId64 "}\n", class,
                     added_sentinels);
}

#ifdef SBP_WITH_SENTENCEPIECE

/* T5's sentinels follow the model's pieces, and mT5's are its last ones. */
static sbp_status open_pieces(sbp_tokenizer *out, sbp_arena *arena, const char *path,
                              int64_t vocabulary, sbp_error *err)
{
    if (sbp_path_is_folder(path))
        path = sbp_print(arena, "%s/spiece.model", path);
    SBP_TRY(sbp_file_read(&out->file, arena, path, SBP_MOST_FILE_BYTES, err));
    if (!(out->pieces = sbp_pieces_open(out->file.data, out->file.size)))
        return SBP_BAD_INPUT(
            err, "%s is not a SentencePiece model; give a file such as spiece.model", path);
    sbp_arena_defer(arena, sbp_pieces_close, out->pieces);
    int count = sbp_pieces_count(out->pieces);
    int own = (int)sbp_max(sbp_pieces_find(out->pieces, "<extra_id_0>"),
                           sbp_pieces_find(out->pieces, "\xe2\x96\x81<extra_id_0>"));
    bool ascends = own >= 0 && sbp_pieces_find(out->pieces, "<extra_id_1>") == own + 1;
    out->end_id = sbp_pieces_end_id(out->pieces);
    out->first_sentinel = own >= 0 ? own : count + T5_SENTINELS - 1;
    out->sentinel_step = ascends ? 1 : -1;
    out->sentinels = T5_SENTINELS;
    out->description = describe(arena, "T5Tokenizer", own >= 0 ? 0 : T5_SENTINELS);
    if (out->end_id < 0)
        return SBP_BAD_INPUT(err, "%s has no end-of-text piece; train it with --eos_id=1", path);
    if (count > vocabulary)
        return SBP_BAD_INPUT(err,
                             "%s has %d pieces, and the model's vocabulary is %" PRId64
                             "; set model.vocab_size to %" PRId64 " or more",
                             path, count, vocabulary, sbp_max(count, out->first_sentinel + 1));
    return SBP_OK;
}

static sbp_status encode_pieces(sbp_ids *ids, sbp_arena *arena, sbp_pieces_model *pieces,
                                sbp_bytes text, sbp_error *err)
{
    const int *found = NULL;
    long count = sbp_pieces_encode(&found, pieces, text.data, text.size);
    for (long i = 0; i < count; i++)
        *SBP_PUSH(arena, *ids) = found[i];
    return count < 0 ? SBP_OUT_OF_MEMORY(err) : SBP_OK;
}

#else

#define open_pieces(out, arena, path, vocabulary, err)                                             \
    SBP_BAD_INPUT(                                                                                 \
        err,                                                                                       \
        "this build has no SentencePiece; install libsentencepiece-dev and g++, and build again")
#define encode_pieces(ids, arena, pieces, text, err)                                               \
    SBP_BAD_INPUT(err, "this build has no SentencePiece")

#endif

static sbp_status check_sentinels(const sbp_tokenizer *t, const sbp_config *config,
                                  int64_t vocabulary, int64_t spans, sbp_error *err)
{
    int64_t highest = t->first_sentinel + (t->sentinel_step > 0 ? spans - 1 : 0);
    if (spans > t->sentinels)
        return SBP_BAD_INPUT(
            err,
            "%s: a sample hides %" PRId64 " spans, and there are %" PRId64
            " sentinels; shorten it, or set data.sentinel to the highest of that many spare ids",
            sbp_config_where(config, "train.sequence_length"), spans, t->sentinels);
    if (sbp_max(highest, t->end_id) >= vocabulary)
        return SBP_BAD_INPUT(
            err,
            "%s: the %s reach id %" PRId64 ", and the model's vocabulary is %" PRId64
            "; set model.vocab_size to %" PRId64 " or more%s",
            sbp_config_where(config, "model.vocab_size"),
            t->is_bytes ? "bytes and sentinels" : "sentinels", sbp_max(highest, t->end_id),
            vocabulary, sbp_max(highest, t->end_id) + 1,
            t->is_bytes ? "" : ", or lower data.sentinel");
    return SBP_OK;
}

sbp_status sbp_tokenizer_open(sbp_tokenizer *out, sbp_arena *arena, const sbp_config *config,
                              int64_t vocabulary, int64_t spans, sbp_error *err)
{
    const sbp_setting *model = sbp_config_get(config, "data.tokenizer");
    const sbp_setting *sentinel = sbp_config_get(config, "data.sentinel");
    const sbp_setting *tokens = sbp_config_get(config, "data.tokens");
    bool is_bytes = !model && sbp_config_get(config, "data.text");
    *out = (sbp_tokenizer){
        .is_bytes = is_bytes,
        .end_id = is_bytes ? 1 : sbp_config_integer(config, "model.eos_token_id", 1),
        .description =
            is_bytes ? describe(arena, "ByT5Tokenizer", sbp_max(spans, BYT5_SENTINELS)) : NULL,
        .first_sentinel = BYTE_IDS,
        .sentinel_step = 1,
        .sentinels = spans};
    if (model)
        SBP_TRY(
            sbp_error_at(model->where, open_pieces(out, arena, model->text, vocabulary, err), err));
    if (tokens && !model && !sentinel)
        return SBP_BAD_INPUT(err,
                             "%s: ids need sentinels; set data.tokenizer, or data.sentinel to the "
                             "id of <extra_id_0>, which is 32099 for T5",
                             tokens->where);
    if (sentinel) {
        out->first_sentinel = sentinel->integer;
        out->sentinel_step = -1;
        out->sentinels = sbp_max(0, sentinel->integer + 1 - (out->is_bytes ? BYTE_IDS : 0));
    }
    return spans == 0 ? SBP_OK : check_sentinels(out, config, vocabulary, spans, err);
}

sbp_status sbp_tokenizer_encode(sbp_ids *ids, sbp_arena *arena, const sbp_tokenizer *tokenizer,
                                sbp_bytes text, sbp_error *err)
{
    if (tokenizer->pieces)
        return encode_pieces(ids, arena, tokenizer->pieces, text, err);
    for (size_t i = 0; i < text.size; i++)
        *SBP_PUSH(arena, *ids) = FIRST_BYTE + (unsigned char)text.data[i];
    return SBP_OK;
}
