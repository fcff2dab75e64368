#include "models/batch.h"

#include <inttypes.h>

#include "formats/safetensors.h"

sbp_batch sbp_batch_new(sbp_arena *arena, const sbp_batch_spec *sizes)
{
    static const char *const names[] = {
        "input_ids",         "attention_mask",         "labels",
        "decoder_input_ids", "decoder_attention_mask", "label_count"};
    int64_t source = sizes->source_length;
    int64_t target = sizes->target_length;
    const int64_t lengths[SBP_BATCH_INPUTS] = {source, source, target ? target : source, target,
                                               target};
    int64_t count = sizes->samples * (2 * source + lengths[SBP_LABELS] + 2 * target) + 1;
    int32_t *values = SBP_NEW(arena, int32_t, count);
    sbp_batch batch = {.size_bytes = (size_t)count * sizeof *values};
    for (int i = 0; i < SBP_BATCH_INPUTS; i++) {
        sbp_shape shape = {2, {sizes->samples, lengths[i]}};
        batch.input[i] = (sbp_input){.name = names[i],
                                     .shape = i == SBP_LABEL_COUNT ? (sbp_shape){0} : shape,
                                     .values = values};
        for (int64_t left = sbp_shape_elements(&batch.input[i].shape); left > 0; left--)
            *values++ = i == SBP_MASK || i == SBP_DECODER_MASK;
    }
    return batch;
}

int32_t sbp_batch_count_labels(sbp_batch *batch)
{
    const sbp_input *labels = &batch->input[SBP_LABELS];
    int32_t count = 0;
    for (int64_t i = sbp_shape_elements(&labels->shape) - 1; i >= 0; i--)
        count += labels->values[i] >= 0;
    return *batch->input[SBP_LABEL_COUNT].values = count;
}

static sbp_status open_batch(sbp_safetensors *file, sbp_batch_spec *sizes, sbp_arena *arena,
                             const char *path, sbp_error *err)
{
    SBP_TRY(sbp_safetensors_open(file, arena, path, err));
    const sbp_stored *ids = sbp_safetensors_find(file, "input_ids");
    const sbp_stored *labels = sbp_safetensors_find(file, "labels");
    if (!ids || !labels)
        return SBP_BAD_INPUT(err, "%s has no tensor %s; a batch needs input_ids and labels", path,
                             ids ? "labels" : "input_ids");
    SBP_TRY(sbp_stored_check(ids, err));
    SBP_TRY(sbp_stored_check(labels, err));
    if (ids->shape.dims != 2 || labels->shape.dims != 2 ||
        ids->shape.extent[0] != labels->shape.extent[0])
        return SBP_BAD_INPUT(
            err, "%s: input_ids is %s and labels is %s; both must be (samples, length)", path,
            sbp_shape_text(&ids->shape).text, sbp_shape_text(&labels->shape).text);
    sizes->samples = ids->shape.extent[0];
    sizes->source_length = ids->shape.extent[1];
    sizes->target_length = labels->shape.extent[1];
    return SBP_OK;
}

sbp_status sbp_batch_measure(sbp_batch_spec *out, sbp_arena *arena, const char *path,
                             sbp_error *err)
{
    sbp_arena *scratch = sbp_arena_child(arena);
    sbp_safetensors file;
    sbp_status status = open_batch(&file, out, scratch, path, err);
    sbp_arena_free(scratch);
    return status;
}

typedef enum { TOKENS, LABELS, MASK } meaning;

typedef struct {
    sbp_safetensors file;
    int64_t vocabulary;
} reader;

static sbp_status read_input(const sbp_input *input, const reader *r, meaning kind, sbp_error *err)
{
    const char *name = input->name;
    const sbp_shape shape = input->shape;
    const sbp_stored *stored = sbp_safetensors_find(&r->file, name);
    SBP_TRY(sbp_stored_check(stored, err));
    if (stored &&
        (!sbp_shape_equal(&stored->shape, &shape) || (!stored->is_integer && kind != MASK)))
        return SBP_BAD_INPUT(err, "%s: %s must be integers of shape %s", r->file.path, name,
                             sbp_shape_text(&shape).text);
    for (int64_t i = 0; stored && i < sbp_shape_elements(&shape); i++) {
        double value = sbp_stored_value(stored, i);
        bool valid = kind == MASK ? value == 0 || value == 1
                                  : (value >= 0 && value < (double)r->vocabulary) ||
                                        (kind == LABELS && value == SBP_IGNORED_LABEL);
        if (!valid)
            return SBP_BAD_INPUT(
                err, "%s: %s[%" PRId64 ", %" PRId64 "] is %g; use 0 to %" PRId64 "%s", r->file.path,
                name, i / shape.extent[1], i % shape.extent[1], value,
                kind == MASK ? 1 : r->vocabulary - 1,
                kind == MASK     ? ""
                : kind == LABELS ? " (the model's vocabulary), or -100 to ignore it"
                                 : " (the model's vocabulary)");
        input->values[i] = (int32_t)value;
    }
    return SBP_OK;
}

sbp_status sbp_batch_check_tokens(const sbp_t5 *model, sbp_error *err)
{
    if (sbp_max(model->decoder_start_token_id, model->pad_token_id) >= model->vocab_size)
        return SBP_BAD_INPUT(
            err,
            "model.decoder_start_token_id and model.pad_token_id must be below model.vocab_size");
    return SBP_OK;
}

void sbp_batch_shift_labels(sbp_batch *batch, const sbp_t5 *model)
{
    const sbp_shape shape = batch->input[SBP_LABELS].shape;
    const int32_t *labels = batch->input[SBP_LABELS].values;
    int32_t *ids = batch->input[SBP_DECODER_IDS].values;
    for (int64_t i = 0; i < sbp_shape_elements(&shape); i++)
        ids[i] = (int32_t)(i % shape.extent[1] == 0 ? model->decoder_start_token_id
                           : labels[i - 1] < 0      ? model->pad_token_id
                                                    : labels[i - 1]);
}

static sbp_status finish_t5(sbp_batch *batch, const reader *r, const sbp_t5 *model, sbp_error *err)
{
    const sbp_input *labels = &batch->input[SBP_LABELS];
    SBP_TRY(read_input(&batch->input[SBP_DECODER_IDS], r, TOKENS, err));
    SBP_TRY(read_input(&batch->input[SBP_DECODER_MASK], r, MASK, err));
    if (!sbp_safetensors_find(&r->file, "decoder_input_ids")) {
        SBP_TRY(sbp_batch_check_tokens(model, err));
        sbp_batch_shift_labels(batch, model);
    }
    for (int64_t i = 0; i < sbp_shape_elements(&labels->shape); i++)
        if (labels->values[i] >= 0 && !batch->input[SBP_DECODER_MASK].values[i])
            return SBP_BAD_INPUT(err,
                                 "%s: labels[%" PRId64 ", %" PRId64
                                 "] counts where decoder_attention_mask is 0; make it -100",
                                 r->file.path, i / labels->shape.extent[1],
                                 i % labels->shape.extent[1]);
    return SBP_OK;
}

/* Each position predicts the next one's label. In transformers, padding after a token sees that
 * token, and OPT counts its positions by the mask. */
static sbp_status finish_causal(sbp_batch *batch, const reader *r, const sbp_model *model,
                                sbp_error *err)
{
    const int64_t *extent = batch->input[SBP_LABELS].shape.extent;
    for (int64_t s = 0; s < extent[0]; s++) {
        int32_t *labels = sbp_batch_row(batch, SBP_LABELS, s);
        const int32_t *mask = sbp_batch_row(batch, SBP_MASK, s);
        int64_t tokens = 0;
        for (int64_t i = 0; i < extent[1]; tokens += mask[i++]) {
            labels[i] = i + 1 < extent[1] ? labels[i + 1] : SBP_IGNORED_LABEL;
            if (labels[i] >= 0 && !mask[i] && tokens)
                return SBP_BAD_INPUT(err,
                                     "%s: labels[%" PRId64 ", %" PRId64
                                     "] counts, and follows padding; make it -100",
                                     r->file.path, s, i + 1);
            if (mask[i] && tokens < i && model->facts.extra_positions)
                return SBP_BAD_INPUT(err,
                                     "%s: sample %" PRId64
                                     " has padding before a token; for %s, pad on the right",
                                     r->file.path, s, model->type);
        }
    }
    return SBP_OK;
}

sbp_status sbp_batch_read(sbp_batch *out, sbp_arena *arena, const char *path,
                          const sbp_model *model, sbp_error *err)
{
    static const meaning kinds[] = {
        [SBP_INPUT_IDS] = TOKENS, [SBP_MASK] = MASK, [SBP_LABELS] = LABELS};
    bool is_causal = sbp_model_is_causal(model);
    reader r = {.vocabulary = model->facts.vocabulary};
    sbp_batch_spec sizes;
    SBP_TRY(open_batch(&r.file, &sizes, arena, path, err));
    if (is_causal)
        sizes.target_length = 0;
    *out = sbp_batch_new(arena, &sizes);
    for (int i = 0; i < SBP_COUNT(kinds); i++)
        SBP_TRY(read_input(&out->input[i], &r, kinds[i], err));
    if (is_causal && sbp_safetensors_find(&r.file, "position_ids"))
        return SBP_BAD_INPUT(err,
                             "%s has position_ids, and sbp counts positions from 0; remove them, "
                             "or pack with data.pairs",
                             path);
    SBP_TRY(is_causal ? finish_causal(out, &r, model, err) : finish_t5(out, &r, &model->t5, err));
    return sbp_batch_count_labels(out)
               ? SBP_OK
               : SBP_BAD_INPUT(err, "%s: every label is -100, so there is no loss to take", path);
}
