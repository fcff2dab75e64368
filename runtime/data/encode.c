#include "runtime/data/encode.h"

sbp_status sbp_encode_find_form(sbp_text_file *file, const sbp_data_rules *rules, sbp_error *err)
{
    sbp_corpus_form form = rules->form;
    SBP_TRY(
        sbp_corpus_find_form(&form, file->bytes, file->path, rules->kind == SBP_DATA_PAIRS, err));
    file->has_records = form == SBP_FORM_JSON_LINES;
    return SBP_OK;
}

/* Either id may be -1, for none. */
static sbp_status add_text(sbp_encoded *out, const sbp_tokenizer *tokenizer, int64_t start_id,
                           sbp_bytes text, int64_t end_id, sbp_error *err)
{
    if (start_id >= 0)
        *SBP_PUSH(out->arena, out->ids) = (int32_t)start_id;
    SBP_TRY(
        sbp_tokenizer_encode_counting(&out->ids, out->unknown, out->arena, tokenizer, text, err));
    if (end_id >= 0)
        *SBP_PUSH(out->arena, out->ids) = (int32_t)end_id;
    return SBP_OK;
}

static sbp_status add_document(sbp_encoded *out, const sbp_tokenizer *tokenizer, sbp_bytes text,
                               sbp_error *err)
{
    return add_text(out, tokenizer, tokenizer->start_id, text, tokenizer->end_id, err);
}

static sbp_status add_pair(sbp_encoded *out, sbp_arena *scratch, const sbp_data_rules *rules,
                           const sbp_bytes text[2], sbp_error *err)
{
    const sbp_tokenizer *tokenizer = rules->tokenizer;
    sbp_pair pair = {.first = out->ids.count};
    size_t size = strlen(rules->prefix) + text[0].size;
    char *input = sbp_alloc(scratch, size + 1, 1);
    memcpy(stpcpy(input, rules->prefix), text[0].data, text[0].size);
    SBP_TRY(add_text(out, tokenizer, tokenizer->start_id, (sbp_bytes){input, size},
                     tokenizer->is_causal ? -1 : tokenizer->end_id, err));
    pair.input = out->ids.count - pair.first;
    SBP_TRY(add_text(out, tokenizer, -1, text[1], tokenizer->end_id, err));
    pair.target = out->ids.count - pair.first - pair.input;
    *SBP_PUSH(out->arena, out->pairs) = pair;
    return SBP_OK;
}

sbp_status sbp_encode(sbp_encoded *out, sbp_skips *skips, const sbp_data_rules *rules,
                      const sbp_text_file *file, size_t start, size_t stop, sbp_error *err)
{
    sbp_arena *scratch = sbp_arena_child(out->arena);
    sbp_documents documents;
    SBP_TRY(sbp_documents_read(&documents, scratch, file, &rules->fields, start, stop, err));
    sbp_skips_add(skips, file, &documents, stop > start ? stop - start : 0);
    for (int d = 0; d < documents.texts.count; d += rules->fields.count)
        SBP_TRY(rules->kind == SBP_DATA_PAIRS
                    ? add_pair(out, scratch, rules, &documents.texts.at[d], err)
                    : add_document(out, rules->tokenizer, documents.texts.at[d], err));
    sbp_arena_free(scratch);
    return SBP_OK;
}
