/* The inputs of a built-in model for a whole step, with the names that transformers gives them.
 * A causal model's labels are those of the next positions, and its decoder's inputs are empty. */
#ifndef SBP_MODELS_BATCH_H
#define SBP_MODELS_BATCH_H

#include "formats/file.h"
#include "models/model.h"

/* One input of the graph, for the whole step. */
typedef struct {
    const char *name;
    sbp_shape shape;
    union {
        int32_t *values;
        void *data; /* of any type */
    };
} sbp_input;

typedef SBP_LIST(sbp_input) sbp_inputs;

enum {
    SBP_INPUT_IDS,
    SBP_MASK,
    SBP_LABELS,
    SBP_DECODER_IDS,
    SBP_DECODER_MASK,
    SBP_LABEL_COUNT,
    SBP_BATCH_INPUTS
};
enum { SBP_IGNORED_LABEL = -100 };

/* The values of all inputs follow each other in memory. */
typedef struct {
    sbp_input input[SBP_BATCH_INPUTS];
    size_t size_bytes;
} sbp_batch;

sbp_batch sbp_batch_new(sbp_arena *arena, const sbp_batch_spec *sizes); /* with masks of ones */
int32_t sbp_batch_count_labels(sbp_batch *batch);                       /* also sets label_count */

static inline sbp_bytes sbp_batch_bytes(const sbp_batch *batch)
{
    return (sbp_bytes){(const char *)batch->input[0].values, batch->size_bytes};
}

static inline int32_t *sbp_batch_row(const sbp_batch *batch, int input, int64_t sample)
{
    return batch->input[input].values + sample * batch->input[input].shape.extent[1];
}

/* That the ids for padding and for the decoder's start are in the vocabulary. */
sbp_status sbp_batch_check_tokens(const sbp_t5 *model, sbp_error *err);

/* Sets the decoder's ids: it reads the labels one position late. */
void sbp_batch_shift_labels(sbp_batch *batch, const sbp_t5 *model);

/* A fixed batch is a safetensors file with input_ids and labels, and any of the model's other
 * inputs. As in transformers, a causal model's labels there are not shifted. */

/* Sets the samples and the lengths. */
sbp_status sbp_batch_measure(sbp_batch_spec *out, sbp_arena *arena, const char *path,
                             sbp_error *err);

/* Checks every value against the model, and gives all the inputs that its graph has. */
sbp_status sbp_batch_read(sbp_batch *out, sbp_arena *arena, const char *path,
                          const sbp_model *model, sbp_error *err);

#endif
