#include "runtime/tokenizer/bpe/bpe.h"

#include <inttypes.h>

#include "libsbp/base/random.h"
#include "libsbp/base/text.h"
#include "libsbp/layout.h"
#include "runtime/tokenizer/bpe/finder.h"
#include "runtime/tokenizer/bpe/pipeline.h"

typedef struct sbp_bpe_encoder {
    sbp_bpe_pipeline pipeline;
    sbp_bpe_model model;
    sbp_bpe_tokens added;
    sbp_map added_by_id;
    sbp_token_finder raw, normalized;
} bpe_encoder;

static sbp_status check_model(const sbp_value *model, sbp_error *err)
{
    const char *type = sbp_value_get(model, "type")->text; /* older files have none */
    if (*type && strcmp(type, "BPE") != 0)
        return SBP_BAD_INPUT(err, "its model is %.40s, and a causal model's must be BPE", type);
    if (sbp_value_get(model, "vocab")->kind != SBP_VALUE_MAP ||
        sbp_value_get(model, "merges")->kind != SBP_VALUE_LIST)
        return SBP_BAD_INPUT(err, "it lacks the model.vocab and model.merges of a BPE "
                                  "tokenizer.json; " SBP_HOW_TO_GET_TOKENIZER_JSON);
    return SBP_OK;
}

/* -1 if it is no token. */
static int64_t find_added(const bpe_encoder *e, const sbp_value *token)
{
    for (int i = 0; token && i < e->added.count; i++)
        if (strcmp(e->added.at[i].text, sbp_bpe_token_text(token)) == 0)
            return e->added.at[i].id;
    return -1;
}

typedef struct {
    sbp_token_finder *finder;
    const sbp_bpe_token *token;
} token_to_find;

static sbp_status take_token(void *context, sbp_text_part part, sbp_error *err)
{
    const token_to_find *t = context;
    (void)err;
    sbp_finder_add(t->finder, part.text, t->token);
    return SBP_OK;
}

/* Gemma 3's text models come with a token for images that they have no row for. */
static sbp_status list_added(sbp_bpe_tokenizer *t, sbp_arena *arena, const sbp_bpe_spec *spec,
                             bool finds_special, sbp_error *err)
{
    bpe_encoder *e = t->encoder;
    for (const sbp_bpe_token *token = e->added.at; token < SBP_END(e->added); token++) {
        const sbp_text_part text = {.text = {token->text, strlen(token->text)}};
        if (token->is_special && token->id >= spec->vocabulary) {
            if (!token->is_default && !t->warning)
                t->warning = sbp_print(arena,
                                       "%s: special tokens past the model's vocabulary of %" PRId64
                                       ", such as %.40s, count as plain text",
                                       spec->name, spec->vocabulary, token->text);
            continue;
        }
        t->ids = sbp_max(t->ids, token->id + 1);
        if (token->id >= e->model.count && !token->is_default)
            t->digest += sbp_random_key(0, (uint64_t)token->id, token->text);
        *sbp_map_slot(&e->added_by_id, &token->id, sizeof token->id) = (void *)token;
        if (token->is_special && !finds_special)
            continue;
        if (token->is_normalized)
            SBP_TRY(sbp_steps_run(&e->pipeline.normalizer, text, take_token,
                                  &(token_to_find){.finder = &e->normalized, .token = token}, err));
        else
            sbp_finder_add(&e->raw, text.text, token);
    }
    return SBP_OK;
}

static sbp_status build(sbp_bpe_tokenizer *out, sbp_arena *arena, const sbp_bpe_source *source,
                        const sbp_bpe_spec *spec, sbp_error *err)
{
    const sbp_value *model = sbp_value_get(source->root, "model");
    bpe_encoder *e = SBP_NEW(arena, bpe_encoder, 1);
    sbp_bpe_pipeline *pipeline = &e->pipeline;
    *pipeline =
        (sbp_bpe_pipeline){.normalizer.arena = arena, .pre_tokenizer.arena = arena, .start_id = -1};
    e->added_by_id.arena = e->raw.nodes.arena = e->normalized.nodes.arena = arena;
    SBP_TRY(check_model(model, err));
    SBP_TRY(sbp_pipeline_read_steps(pipeline, source->steps, err));
    if (!source->drops_post_processor)
        SBP_TRY(sbp_pipeline_read_start(pipeline, source->root, err));
    SBP_TRY(sbp_bpe_model_read(&e->model, arena, model, pipeline->options, err));
    SBP_TRY(sbp_bpe_added_read(&e->added, arena, source, &e->model, err));
    int64_t default_end_id = find_added(e, sbp_value_get(source->defaults, "eos_token"));
    *out = (sbp_bpe_tokenizer){
        .start_id = pipeline->start_id,
        .end_id = find_added(e, sbp_bpe_named_token(source, "eos_token")),
        .default_end_id = default_end_id < spec->vocabulary ? default_end_id : -1,
        .digest = e->model.digest,
        .marks_words = sbp_steps_have(&pipeline->normalizer, SBP_TEXT_PREPEND) ||
                       sbp_steps_have(&pipeline->pre_tokenizer, SBP_TEXT_PREPEND),
        .encoder = e};
    if (out->end_id < 0)
        out->end_id = find_added(e, sbp_value_get(source->map, "eos_token"));
    out->ids = sbp_max(e->model.id_limit, sbp_max(out->start_id, out->end_id) + 1);
    if (source->unsuited_class)
        out->warning = sbp_print(arena,
                                 "%s: AutoTokenizer would load it as a %s, which does not suit its "
                                 "vocabulary; load checkpoints with PreTrainedTokenizerFast",
                                 spec->name, source->unsuited_class);
    return list_added(out, arena, spec,
                      !sbp_value_is(source->config, "split_special_tokens", "true"), err);
}

static sbp_status load(sbp_bpe_tokenizer *out, sbp_arena *arena, sbp_arena *scratch,
                       const sbp_bpe_spec *spec, sbp_error *err)
{
    sbp_bpe_source source;
    sbp_error cause;
    if (!spec->file[SBP_FILE_TOKENIZER].data)
        return SBP_BAD_INPUT(
            err, "a causal model needs a tokenizer.json; " SBP_HOW_TO_GET_TOKENIZER_JSON);
    SBP_TRY(sbp_bpe_source_read(&source, scratch, spec->file, spec->model_type, err));
    sbp_status status = build(out, arena, &source, spec, &cause);
    if (status != SBP_ERR_INPUT)
        return status == SBP_OK ? SBP_OK : SBP_OUT_OF_MEMORY(err);
    return SBP_BAD_INPUT(err, "%s; give ids as data.tokens, which python -m sbp.convert writes",
                         cause.message);
}

sbp_status sbp_bpe_load(sbp_bpe_tokenizer *out, sbp_arena *arena, const sbp_bpe_spec *spec,
                        sbp_error *err)
{
    sbp_arena *scratch = sbp_arena_child(arena);
    sbp_status status = load(out, arena, scratch, spec, err);
    sbp_arena_free(scratch);
    if (status != SBP_OK)
        *out = (sbp_bpe_tokenizer){0};
    return sbp_error_at(spec->name, status, err);
}

typedef struct {
    bpe_encoder *encoder;
    sbp_ids *ids;
    sbp_arena *arena;
} bpe_output;

/* Appends the tokens that `finder` knows, and runs `steps` on the text between them. */
static sbp_status cut_at_tokens(bpe_output *out, sbp_text_part part, const sbp_token_finder *finder,
                                sbp_text_steps *steps, sbp_part_taker *take, sbp_error *err)
{
    sbp_found_token found = {.text = part.text};
    do {
        sbp_finder_next(&found, finder);
        SBP_TRY(
            sbp_steps_run(steps, sbp_text_part_of(part, found.start, found.stop), take, out, err));
        if (found.token)
            *SBP_PUSH(out->arena, *out->ids) = found.token->id;
    } while (found.token);
    return SBP_OK;
}

static sbp_status take_word(void *context, sbp_text_part word, sbp_error *err)
{
    const bpe_output *out = context;
    (void)err;
    sbp_bpe_model_append(out->ids, out->arena, &out->encoder->model, word.text);
    return SBP_OK;
}

static sbp_status take_normalized(void *context, sbp_text_part part, sbp_error *err)
{
    bpe_encoder *e = ((bpe_output *)context)->encoder;
    return cut_at_tokens(context, part, &e->normalized, &e->pipeline.pre_tokenizer, take_word, err);
}

sbp_status sbp_bpe_append(sbp_ids *ids, sbp_unknown_count *unknown, sbp_arena *arena,
                          const sbp_bpe_tokenizer *bpe, sbp_bytes text, sbp_error *err)
{
    bpe_encoder *e = bpe->encoder;
    int before = ids->count;
    if (text.size == 0)
        return SBP_OK;
    if (!sbp_is_utf8(text.data, text.size))
        return SBP_BAD_INPUT(err, "a text is not UTF-8; convert it, as with iconv -t utf-8");
    e->model.unknown_ids = e->model.lost_letters = 0;
    SBP_TRY(cut_at_tokens(&(bpe_output){.encoder = e, .ids = ids, .arena = arena},
                          (sbp_text_part){.text = text, .is_first = true}, &e->raw,
                          &e->pipeline.normalizer, take_normalized, err));
    if (!unknown)
        return SBP_OK;
    bool counts_bytes = sbp_steps_have(&e->pipeline.pre_tokenizer, SBP_TEXT_SPELL_BYTES);
    for (size_t at = 0; at < text.size; at += counts_bytes ? 1 : sbp_character_size(text.data + at))
        unknown->letters++;
    unknown->ids += ids->count - before;
    unknown->unknown_ids += e->model.unknown_ids;
    unknown->lost_letters += e->model.lost_letters;
    return SBP_OK;
}

static sbp_bytes with_spaces(sbp_arena *arena, const char *token, const char *space)
{
    char *text = sbp_print(arena, "%s", token);
    for (char *mark = text; space && (mark = strstr(mark, space)); mark++) {
        *mark = ' ';
        memmove(mark + 1, mark + strlen(space), strlen(mark + strlen(space)) + 1);
    }
    return (sbp_bytes){text, strlen(text)};
}

sbp_bytes sbp_bpe_decode(sbp_arena *arena, const sbp_bpe_tokenizer *bpe, int32_t id)
{
    const bpe_encoder *e = bpe->encoder;
    const sbp_bpe_token *added = sbp_map_find(&e->added_by_id, &id, sizeof id);
    if (added)
        return with_spaces(arena, added->text, added->is_special ? NULL : e->pipeline.space);
    if (id < 0 || id >= e->model.id_limit || !e->model.token[id])
        return (sbp_bytes){0};
    for (int byte = 0; byte < 256; byte++)
        if (e->model.byte_id[byte] == id)
            return (sbp_bytes){sbp_print(arena, "%c", byte), 1};
    if (sbp_steps_have(&e->pipeline.pre_tokenizer, SBP_TEXT_SPELL_BYTES))
        return sbp_bytes_unspell(arena, e->model.token[id]);
    return with_spaces(arena, e->model.token[id], e->pipeline.space);
}
