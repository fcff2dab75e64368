/* A fixed T5 batch in a safetensors file: input_ids and labels, and optionally attention_mask,
 * decoder_input_ids and decoder_attention_mask, with the meanings that transformers gives them. */
#ifndef SBP_FORMATS_BATCH_H
#define SBP_FORMATS_BATCH_H

#include "models/t5.h"

/* One input of the graph, for the whole step. */
typedef struct {
    const char *name;
    sbp_shape shape;
    int32_t *values;
} sbp_input;

typedef struct {
    SBP_LIST(sbp_input) inputs;
} sbp_batch;

/* Sets the samples and the lengths. */
sbp_status sbp_batch_measure(sbp_t5_batch *out, sbp_arena *arena, const char *path, sbp_error *err);

/* Checks every value against the model, and gives all the inputs that its graph has. */
sbp_status sbp_batch_read(sbp_batch *out, sbp_arena *arena, const char *path, const sbp_t5 *model,
                          sbp_error *err);

#endif
