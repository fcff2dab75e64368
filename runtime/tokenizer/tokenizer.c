#include "runtime/tokenizer/tokenizer.h"

#include <inttypes.h>
#include <string.h>

/* ByT5 has padding, the end and an unknown, then the bytes, then its sentinels. */
enum { BYTES_END_ID = 1, FIRST_BYTE = 3, BYTE_IDS = FIRST_BYTE + 256, BYT5_SENTINELS = 125 };

static sbp_bytes describe(sbp_arena *arena, const char *class, int64_t added_sentinels)
{
    const char *text =
        sbp_print(arena, "{\"tokenizer_class\": \"%s\", \"extra_ids\": %" PRId64 "}\n", class,
                  added_sentinels);
    return (sbp_bytes){text, strlen(text)};
}

static sbp_tokenizer_files bytes_files(sbp_arena *arena, int64_t spans)
{
    return (sbp_tokenizer_files){.name = "bytes",
                                 .file[SBP_FILE_TOKENIZER_CONFIG] = describe(
                                     arena, "ByT5Tokenizer", sbp_max(spans, BYT5_SENTINELS))};
}

static bool has_pieces(const sbp_tokenizer_files *files)
{
    return files->file[SBP_FILE_TOKENIZER].data || files->file[SBP_FILE_PIECES].data;
}

static bool is_bytes(const sbp_tokenizer_files *files)
{
    const char *config = files->file[SBP_FILE_TOKENIZER_CONFIG].data;
    return !has_pieces(files) && config && strstr(config, "\"ByT5Tokenizer\"");
}

static bool is_there(const sbp_tokenizer_files *files)
{
    return files && (has_pieces(files) || is_bytes(files));
}

static bool is_causal(const sbp_config *config)
{
    return config->family && config->family->architecture->is_decoder_only;
}

/* Refuses a causal model's folder that has its tokenizer only in an older form. */
static sbp_status check_form(sbp_arena *arena, const char *folder, sbp_error *err)
{
    static const char *const older[] = {"vocab.json", "tokenizer.model"};
    for (int i = 0; i < SBP_COUNT(older); i++) {
        const char *path = sbp_path_join(arena, folder, older[i]);
        if (sbp_path_exists(path))
            return SBP_BAD_INPUT(
                err, "%s has no tokenizer.json beside it; " SBP_HOW_TO_GET_TOKENIZER_JSON, path);
    }
    return SBP_OK;
}

/* Links must lead to where that of `anchor` does. */
static sbp_status read_folder(sbp_tokenizer_files *out, sbp_arena *arena, const char *folder,
                              sbp_checkpoint_file anchor, sbp_error *err)
{
    *out = (sbp_tokenizer_files){0};
    for (sbp_checkpoint_file f = SBP_FILE_PIECES; f < SBP_FILE_GENERATION; f++)
        SBP_TRY(sbp_folder_read(&out->file[f], arena, folder, f, anchor, err));
    if (has_pieces(out))
        out->name = sbp_folder_file(arena, folder,
                                    out->file[SBP_FILE_TOKENIZER].data ? SBP_FILE_TOKENIZER
                                                                       : SBP_FILE_PIECES);
    else if (is_bytes(out))
        out->name = "bytes";
    return SBP_OK;
}

static sbp_status read_given(sbp_tokenizer_files *out, sbp_arena *arena, const sbp_config *config,
                             sbp_error *err)
{
    const sbp_assignment *given = config->given.tokenizer;
    const char *path = sbp_print(arena, "%s", given->text);
    if (strcmp(given->value->text, "bytes") == 0) {
        *out = bytes_files(arena, 0);
        return SBP_OK;
    }
    if (!sbp_path_is_folder(path)) {
        *out = (sbp_tokenizer_files){.name = path};
        return sbp_file_read(
            &out->file[sbp_path_ends_with(path, ".json") ? SBP_FILE_TOKENIZER : SBP_FILE_PIECES],
            arena, path, SBP_MOST_FILE_BYTES, err);
    }
    sbp_checkpoint_file first = SBP_FILE_PIECES;
    while (first < SBP_FILE_TOKENIZER_CONFIG &&
           !sbp_path_exists(sbp_folder_file(arena, path, first)))
        first++;
    sbp_status status = read_folder(out, arena, path, first, err);
    if (is_causal(config) && !is_there(out) && first == SBP_FILE_TOKENIZER_CONFIG)
        SBP_TRY(check_form(arena, path, err));
    if (status != SBP_OK || is_there(out))
        return status;
    return SBP_BAD_INPUT(err, "%s holds %s", path,
                         is_causal(config) ? "no tokenizer.json"
                                           : "neither a tokenizer.json nor a spiece.model");
}

static sbp_status read_models(sbp_tokenizer_files *out, sbp_arena *arena, const sbp_config *config,
                              sbp_error *err)
{
    const sbp_assignment *from = config->given.model_from;
    *out = (sbp_tokenizer_files){0};
    if (!from)
        return SBP_OK;
    return sbp_error_at(
        from->where,
        read_folder(out, arena, sbp_path_beside(arena, from->text, ""), SBP_FILE_CONFIG, err), err);
}

/* Whether `other` is known to give other ids. */
static bool differs(const sbp_tokenizer *t, sbp_arena *arena, const sbp_tokenizer_files *other,
                    int64_t vocabulary)
{
    if (!is_there(other) || t->is_bytes || is_bytes(other))
        return is_there(other) && t->is_bytes != is_bytes(other);
    sbp_arena *scratch = sbp_arena_child(arena);
    sbp_tokenizer loaded = {.files = *other, .family = t->family, .is_causal = t->is_causal};
    sbp_tokenizer_load_for_decoding(&loaded, scratch, vocabulary);
    bool is_other = (loaded.pieces.encoder && loaded.pieces.digest != t->pieces.digest) ||
                    (loaded.bpe.encoder && loaded.bpe.digest != t->bpe.digest);
    sbp_arena_free(scratch);
    return is_other;
}

/* `needs_ids` is false where the tokenizer is only handed on to checkpoints. */
static sbp_status choose(sbp_tokenizer_files *out, sbp_arena *arena, const sbp_config *config,
                         const sbp_run_origin *origin, bool needs_ids, sbp_error *err)
{
    const sbp_assignment *given = config->given.tokenizer;
    const sbp_assignment *text = config->given.text ? config->given.text : config->given.pairs;
    if (given)
        return sbp_error_at(given->where, read_given(out, arena, config, err), err);
    if (is_there(origin->own) || (origin->own && !needs_ids)) {
        const char *name = is_bytes(origin->own) ? "bytes" : origin->own->name;
        *out = (sbp_tokenizer_files){.name = name ? sbp_print(arena, "%s", name) : NULL};
        for (sbp_checkpoint_file f = SBP_FILE_PIECES; f < SBP_FILE_GENERATION; f++) {
            const sbp_bytes file = origin->own->file[f];
            out->file[f] = (sbp_bytes){file.data ? sbp_copy(arena, file.data, file.size + 1) : NULL,
                                       file.size};
        }
        return SBP_OK;
    }
    sbp_status status = read_models(out, arena, config, err);
    if (status != SBP_OK && (needs_ids || status != SBP_ERR_INPUT))
        return status;
    if (is_there(out) || (status == SBP_OK && !needs_ids))
        return SBP_OK;
    const sbp_assignment *from = config->given.model_from;
    if (text && from && is_causal(config))
        SBP_TRY_AT(from->where, check_form(arena, sbp_path_beside(arena, from->text, ""), err),
                   err);
    if (text && origin->weights)
        return SBP_BAD_INPUT(err,
                             "%s: the weights of %s came without a tokenizer.json%s; set "
                             "data.tokenizer to the one that they were trained with, or to bytes",
                             text->where, origin->weights,
                             is_causal(config) ? "" : " or a spiece.model");
    if (!text && needs_ids)
        return SBP_BAD_INPUT(err,
                             "%s: ids need sentinels; set data.tokenizer, or data.sentinel to the "
                             "id of <extra_id_0>, which is 32099 for T5",
                             SBP_WHERE(config, tokens));
    *out = text ? bytes_files(arena, 0) : (sbp_tokenizer_files){0};
    return SBP_OK;
}

static sbp_status load_pieces(sbp_tokenizer *t, sbp_arena *arena, int64_t vocabulary,
                              sbp_error *err)
{
    sbp_piece_tokenizer *pieces = &t->pieces;
    SBP_TRY(sbp_pieces_load(pieces, arena, t->files.file, t->files.name, vocabulary, err));
    t->end_id = pieces->end_id;
    t->sentinels = pieces->sentinels;
    t->marks_words = true;
    if (!t->files.file[SBP_FILE_TOKENIZER_CONFIG].data)
        t->files.file[SBP_FILE_TOKENIZER_CONFIG] =
            describe(arena, "T5Tokenizer", pieces->added_sentinels);
    if (pieces->ids > vocabulary)
        return SBP_BAD_INPUT(err,
                             "%s has %" PRId64 " pieces, and the model's vocabulary is %" PRId64
                             "; set model.vocab_size to %" PRId64 " or more",
                             t->files.name, pieces->ids, vocabulary,
                             sbp_max(pieces->ids, t->sentinels.first + 1));
    return SBP_OK;
}

/* With another tokenizer the weights make no sense. That may be meant for a model's, which the
 * config can replace, and never for a checkpoint's. */
static sbp_status compare(sbp_tokenizer *t, sbp_arena *arena, const sbp_config *config,
                          const sbp_run_origin *origin, int64_t vocabulary, sbp_error *err)
{
    const sbp_assignment *given = config->given.tokenizer;
    if (given && differs(t, arena, origin->own, vocabulary))
        return SBP_BAD_INPUT(err,
                             "%s: %s was trained with another tokenizer; to keep that one, use "
                             "--set data.tokenizer=~",
                             given->where, origin->weights);
    sbp_arena *scratch = sbp_arena_child(arena);
    sbp_tokenizer_files models;
    if ((given || origin->own) && origin->weights &&
        read_models(&models, scratch, config, NULL) == SBP_OK &&
        differs(t, scratch, &models, vocabulary))
        t->warning = sbp_print(arena, "the tokenizer, %s, is not the model's own, %s",
                               t->files.name, models.name);
    sbp_arena_free(scratch);
    return SBP_OK;
}

static sbp_status count_sentinels(sbp_tokenizer *t, const sbp_config *config, int64_t vocabulary,
                                  sbp_error *err)
{
    sbp_sentinels *s = &t->sentinels;
    const sbp_assignment *given = config->given.sentinel_count;
    int64_t most = sbp_max(0, s->step > 0 ? vocabulary - s->first
                                          : s->first + 1 - (t->is_bytes ? BYTE_IDS : 0));
    if (given && s->step && given->integer > most)
        return SBP_BAD_INPUT(
            err, "%s: the sentinels start at id %" PRId64 ", so there are at most %" PRId64,
            given->where, s->first, most);
    if (given || config->given.sentinel)
        s->count = sbp_min(most, config->settings.sentinel_count);
    return SBP_OK;
}

/* A full set of sentinels serves any number of spans, since it can be used again. */
static sbp_status check_sentinels(const sbp_tokenizer *t, const sbp_config *config,
                                  int64_t vocabulary, int64_t spans, sbp_error *err)
{
    const sbp_sentinels *s = &t->sentinels;
    int64_t highest =
        sbp_max(t->end_id, s->first + (s->step > 0 ? sbp_min(spans, s->count) - 1 : 0));
    if (spans > s->count && s->count < SBP_T5_SENTINELS && !config->given.sentinel_count)
        return SBP_BAD_INPUT(
            err,
            "%s: a sample hides %" PRId64 " spans, and there are %" PRId64
            " sentinels; shorten it, or set data.sentinel to the highest of that many spare ids",
            SBP_WHERE(config, sequence_length), spans, s->count);
    if (highest >= vocabulary)
        return SBP_BAD_INPUT(
            err,
            "%s: the %s reach id %" PRId64 ", and the model's vocabulary is %" PRId64
            "; set model.vocab_size to %" PRId64 " or more%s",
            SBP_WHERE(config, vocab_size), t->is_bytes ? "bytes and sentinels" : "sentinels",
            highest, vocabulary, highest + 1, t->is_bytes ? "" : ", or lower data.sentinel");
    return SBP_OK;
}

static sbp_status open_for_t5(sbp_tokenizer *out, sbp_arena *arena, const sbp_config *config,
                              const sbp_run_origin *origin, int64_t vocabulary, int64_t spans,
                              sbp_error *err)
{
    const sbp_assignment *sentinel = config->given.sentinel;
    bool needs_ids = config->given.text || config->given.pairs || config->given.tokenizer ||
                     (config->given.tokens && !sentinel);
    out->end_id = config->settings.eos_token_id;
    SBP_TRY(choose(&out->files, arena, config, origin, needs_ids, err));
    out->is_bytes = needs_ids && is_bytes(&out->files);
    if (out->is_bytes) {
        int64_t count = sbp_min(spans, sbp_max(SBP_T5_SENTINELS, vocabulary - BYTE_IDS));
        out->files = bytes_files(arena, count);
        out->end_id = BYTES_END_ID;
        out->sentinels = (sbp_sentinels){.first = BYTE_IDS, .step = 1, .count = count};
    } else if (needs_ids) {
        SBP_TRY(load_pieces(out, arena, vocabulary, err));
    }
    if (needs_ids)
        SBP_TRY(compare(out, arena, config, origin, vocabulary, err));
    if (sentinel)
        out->sentinels = (sbp_sentinels){.first = sentinel->integer, .step = -1};
    SBP_TRY(count_sentinels(out, config, vocabulary, err));
    return spans == 0 && !(out->is_bytes && config->given.pairs)
               ? SBP_OK
               : check_sentinels(out, config, vocabulary, spans, err);
}

static sbp_status check_vocabulary(const sbp_tokenizer *t, const sbp_config *config, int64_t ids,
                                   int64_t vocabulary, sbp_error *err)
{
    if (ids <= vocabulary)
        return SBP_OK;
    return SBP_BAD_INPUT(err,
                         "%s: the tokenizer, %s, has %" PRId64
                         " ids, and the model's vocabulary is "
                         "%" PRId64 "; set model.vocab_size to %" PRId64 " or more",
                         SBP_WHERE(config, vocab_size), t->files.name, ids, vocabulary, ids);
}

static sbp_bpe_spec bpe_spec(const sbp_tokenizer *t, int64_t vocabulary)
{
    return (sbp_bpe_spec){.file = t->files.file,
                          .name = t->files.name ? t->files.name : "",
                          .model_type = t->family->name,
                          .vocabulary = vocabulary};
}

/* `t` comes with the model's end id, or -1. */
static sbp_status load_bpe(sbp_tokenizer *t, sbp_arena *arena, const sbp_config *config,
                           int64_t vocabulary, sbp_error *err)
{
    const sbp_bpe_spec spec = bpe_spec(t, vocabulary);
    SBP_TRY(sbp_bpe_load(&t->bpe, arena, &spec, err));
    SBP_TRY(check_vocabulary(t, config, t->bpe.ids, vocabulary, err));
    t->start_id = t->bpe.start_id;
    t->marks_words = t->bpe.marks_words;
    t->warning = t->bpe.warning;
    if (t->bpe.end_id >= 0)
        t->end_id = t->bpe.end_id;
    if (t->end_id < 0)
        t->end_id = t->bpe.default_end_id;
    if (t->end_id < 0)
        return SBP_BAD_INPUT(err,
                             "%s: no token is known to end a document; set model.eos_token_id, or "
                             "give a folder whose tokenizer_config.json has an eos_token",
                             t->files.name);
    if (t->end_id >= vocabulary)
        return SBP_BAD_INPUT(err,
                             "%s: the model's vocabulary of %" PRId64 " has no id %" PRId64
                             "; set model.eos_token_id to the token that ends a document",
                             SBP_WHERE(config, eos_token_id), vocabulary, t->end_id);
    return SBP_OK;
}

static sbp_status open_for_causal(sbp_tokenizer *out, sbp_arena *arena, const sbp_config *config,
                                  const sbp_run_origin *origin, int64_t vocabulary, sbp_error *err)
{
    const sbp_assignment *end = config->last.eos_token_id;
    bool needs_ids = config->given.text || config->given.pairs;
    out->end_id = end && !end->is_unset ? end->integer : -1;
    SBP_TRY(choose(&out->files, arena, config, origin, needs_ids, err));
    out->is_bytes = (needs_ids || config->given.tokenizer) && is_bytes(&out->files);
    if (out->is_bytes) {
        out->files = (sbp_tokenizer_files){.name = "bytes",
                                           .file[SBP_FILE_TOKENIZER_CONFIG] =
                                               describe(arena, "ByT5Tokenizer", 0)};
        out->end_id = BYTES_END_ID;
        SBP_TRY(check_vocabulary(out, config, BYTE_IDS, vocabulary, err));
    } else if (needs_ids) {
        SBP_TRY(load_bpe(out, arena, config, vocabulary, err));
    } else if (config->given.tokenizer) {
        sbp_tokenizer_load_for_decoding(out, arena, vocabulary); /* to compare it, if it loads */
    }
    return out->is_bytes || out->bpe.encoder ? compare(out, arena, config, origin, vocabulary, err)
                                             : SBP_OK;
}

sbp_status sbp_tokenizer_open(sbp_tokenizer *out, sbp_arena *arena, const sbp_config *config,
                              const sbp_run_origin *origin, int64_t vocabulary, int64_t spans,
                              sbp_error *err)
{
    *out =
        (sbp_tokenizer){.family = config->family, .is_causal = is_causal(config), .start_id = -1};
    return out->is_causal ? open_for_causal(out, arena, config, origin, vocabulary, err)
                          : open_for_t5(out, arena, config, origin, vocabulary, spans, err);
}

void sbp_tokenizer_load_for_decoding(sbp_tokenizer *tokenizer, sbp_arena *arena, int64_t vocabulary)
{
    sbp_tokenizer *t = tokenizer;
    if (t->is_bytes || t->pieces.encoder || t->bpe.encoder)
        return;
    if (t->is_causal) {
        const sbp_bpe_spec spec = bpe_spec(t, vocabulary);
        t->marks_words = sbp_bpe_load(&t->bpe, arena, &spec, NULL) == SBP_OK && t->bpe.marks_words;
    } else if (sbp_pieces_load(&t->pieces, arena, t->files.file, "", vocabulary, NULL) == SBP_OK) {
        t->marks_words = true;
    } else {
        t->pieces.encoder = NULL;
    }
}

sbp_status sbp_tokenizer_encode(sbp_ids *ids, sbp_arena *arena, const sbp_tokenizer *tokenizer,
                                sbp_bytes text, sbp_error *err)
{
    return sbp_tokenizer_encode_counting(ids, NULL, arena, tokenizer, text, err);
}

sbp_status sbp_tokenizer_encode_counting(sbp_ids *ids, sbp_unknown_count *unknown, sbp_arena *arena,
                                         const sbp_tokenizer *tokenizer, sbp_bytes text,
                                         sbp_error *err)
{
    int before = ids->count;
    if (tokenizer->bpe.encoder)
        return sbp_error_at(tokenizer->files.name,
                            sbp_bpe_append(ids, unknown, arena, &tokenizer->bpe, text, err), err);
    if (!tokenizer->is_bytes) {
        SBP_TRY(sbp_pieces_append(ids, arena, &tokenizer->pieces, text, err));
        if (unknown && ids->count > before)
            sbp_pieces_count_unknown(unknown, &tokenizer->pieces, text, ids->at + before,
                                     ids->count - before);
        return SBP_OK;
    }
    for (size_t i = 0; i < text.size; i++)
        *SBP_PUSH(arena, *ids) = FIRST_BYTE + (unsigned char)text.data[i];
    return SBP_OK;
}

sbp_bytes sbp_tokenizer_decode(sbp_arena *arena, const sbp_tokenizer *tokenizer, int32_t id)
{
    static const char *const specials[FIRST_BYTE] = {"<pad>", "</s>", "<unk>"};
    const char *text = NULL;
    if (tokenizer->is_bytes && id >= FIRST_BYTE && id < BYTE_IDS)
        return (sbp_bytes){sbp_print(arena, "%c", id - FIRST_BYTE), 1};
    const sbp_bytes token =
        tokenizer->bpe.encoder ? sbp_bpe_decode(arena, &tokenizer->bpe, id) : (sbp_bytes){0};
    if (token.data)
        return token;
    if (tokenizer->is_bytes)
        text = id < FIRST_BYTE ? specials[id] : NULL;
    else if (tokenizer->pieces.encoder)
        text = sbp_pieces_decode(arena, &tokenizer->pieces, id);
    if (!text)
        text = sbp_print(arena, "<%d>", (int)id);
    return (sbp_bytes){text, strlen(text)};
}
