#include "formats/batch.h"

#include <inttypes.h>

#include "formats/safetensors.h"

enum { IGNORED_LABEL = -100 };

static sbp_status open_batch(sbp_safetensors *file, sbp_t5_batch *sizes, sbp_arena *arena,
                             const char *path, sbp_error *err)
{
    SBP_TRY(sbp_safetensors_open(file, arena, path, err));
    const sbp_stored *ids = sbp_safetensors_find(file, "input_ids");
    const sbp_stored *labels = sbp_safetensors_find(file, "labels");
    if (!ids || !labels)
        return SBP_BAD_INPUT(err, "%s has no tensor %s; a batch needs input_ids and labels", path,
                             ids ? "labels" : "input_ids");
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

sbp_status sbp_batch_measure(sbp_t5_batch *out, sbp_arena *arena, const char *path, sbp_error *err)
{
    sbp_arena *scratch = sbp_arena_child(arena);
    sbp_safetensors file;
    sbp_status status = open_batch(&file, out, scratch, path, err);
    sbp_arena_free(scratch);
    return status;
}

typedef enum { TOKENS, LABELS, MASK } meaning;

typedef struct {
    sbp_arena *arena;
    sbp_batch *batch;
    sbp_safetensors file;
    int64_t vocabulary;
} reader;

static int32_t *add_input(const reader *r, const char *name, sbp_shape shape)
{
    sbp_input *input = SBP_PUSH(r->arena, r->batch->inputs);
    *input = (sbp_input){name, shape, SBP_NEW(r->arena, int32_t, sbp_shape_elements(&shape))};
    return input->values;
}

/* An input that the file lacks is all ones. */
static sbp_status read_input(int32_t **out, const reader *r, const char *name, sbp_shape shape,
                             meaning kind, sbp_error *err)
{
    const sbp_stored *stored = sbp_safetensors_find(&r->file, name);
    if (stored &&
        (!sbp_shape_equal(&stored->shape, &shape) || (!stored->is_integer && kind != MASK)))
        return SBP_BAD_INPUT(err, "%s: %s must be integers of shape %s", r->file.path, name,
                             sbp_shape_text(&shape).text);
    int32_t *values = *out = add_input(r, name, shape);
    for (int64_t i = 0; i < sbp_shape_elements(&shape); i++) {
        double value = stored ? sbp_stored_value(stored, i) : 1;
        bool valid = kind == MASK ? value == 0 || value == 1
                                  : (value >= 0 && value < (double)r->vocabulary) ||
                                        (kind == LABELS && value == IGNORED_LABEL);
        if (stored && !valid)
            return SBP_BAD_INPUT(
                err, "%s: %s[%" PRId64 ", %" PRId64 "] is %g; use 0 to %" PRId64 "%s", r->file.path,
                name, i / shape.extent[1], i % shape.extent[1], value,
                kind == MASK ? 1 : r->vocabulary - 1,
                kind == MASK     ? ""
                : kind == LABELS ? " (the model's vocabulary), or -100 to ignore it"
                                 : " (the model's vocabulary)");
        values[i] = (int32_t)value;
    }
    return SBP_OK;
}

/* The decoder reads the labels one position late. */
static sbp_status shift_labels(int32_t *ids, const int32_t *labels, sbp_shape shape,
                               const sbp_t5 *model, sbp_error *err)
{
    if (sbp_max(model->decoder_start_token_id, model->pad_token_id) >= model->vocab_size)
        return SBP_BAD_INPUT(
            err,
            "model.decoder_start_token_id and model.pad_token_id must be below model.vocab_size");
    for (int64_t i = 0; i < sbp_shape_elements(&shape); i++)
        ids[i] = (int32_t)(i % shape.extent[1] == 0 ? model->decoder_start_token_id
                           : labels[i - 1] < 0      ? model->pad_token_id
                                                    : labels[i - 1]);
    return SBP_OK;
}

sbp_status sbp_batch_read(sbp_batch *out, sbp_arena *arena, const char *path, const sbp_t5 *model,
                          sbp_error *err)
{
    reader r = {arena, out, .vocabulary = model->vocab_size};
    sbp_t5_batch sizes;
    *out = (sbp_batch){0};
    SBP_TRY(open_batch(&r.file, &sizes, arena, path, err));
    sbp_shape source = {2, {sizes.samples, sizes.source_length}};
    sbp_shape target = {2, {sizes.samples, sizes.target_length}};
    int32_t *ids = NULL;
    int32_t *mask = NULL;
    int32_t *labels = NULL;
    SBP_TRY(read_input(&ids, &r, "input_ids", source, TOKENS, err));
    SBP_TRY(read_input(&mask, &r, "attention_mask", source, MASK, err));
    SBP_TRY(read_input(&labels, &r, "labels", target, LABELS, err));
    SBP_TRY(read_input(&ids, &r, "decoder_input_ids", target, TOKENS, err));
    SBP_TRY(read_input(&mask, &r, "decoder_attention_mask", target, MASK, err));
    if (!sbp_safetensors_find(&r.file, "decoder_input_ids"))
        SBP_TRY(shift_labels(ids, labels, target, model, err));

    int32_t *count = add_input(&r, "label_count", (sbp_shape){0});
    for (int64_t i = 0; i < sbp_shape_elements(&target); i++) {
        if (labels[i] >= 0 && !mask[i])
            return SBP_BAD_INPUT(err,
                                 "%s: labels[%" PRId64 ", %" PRId64
                                 "] counts where decoder_attention_mask is 0; make it -100",
                                 path, i / sizes.target_length, i % sizes.target_length);
        *count += labels[i] >= 0;
    }
    return *count
               ? SBP_OK
               : SBP_BAD_INPUT(err, "%s: every label is -100, so there is no loss to take", path);
}
