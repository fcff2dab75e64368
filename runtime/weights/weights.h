/* The tensors that last for a whole run, on their way between files and the device. Each rank makes
 * or reads its own shards, and no more. */
#ifndef SBP_RUNTIME_WEIGHTS_WEIGHTS_H
#define SBP_RUNTIME_WEIGHTS_WEIGHTS_H

#include "driver/config/config.h"
#include "models/stored.h"
#include "runtime/executor/executor.h"
#include "runtime/weights/checksum.h"

/* Whether a model's file has it: a parameter, or a buffer such as a router's bias. */
static inline bool sbp_is_weight(const sbp_tensor *tensor)
{
    return tensor->kind == SBP_TENSOR_PARAMETER || tensor->is_constant;
}

/* shards.c. A function for each run of a shard's elements, in fp32. */
typedef bool sbp_run_function(void *context, float *values, sbp_file_run run);

/* Sets this rank's shard, which lies in a file in that form. The second draws its first values. */
void sbp_shard_fill(const sbp_executor *executor, const sbp_lasting *lasting,
                    const sbp_file_form *form, sbp_run_function *read, void *context,
                    sbp_arena *scratch);
void sbp_shard_draw(const sbp_executor *executor, const sbp_lasting *lasting,
                    const sbp_tensor *drawn, sbp_arena *scratch);

/* Hands it out. False once the function has said so. */
bool sbp_shard_visit(const sbp_executor *executor, const sbp_lasting *lasting,
                     const sbp_file_form *form, sbp_run_function *write, void *context,
                     sbp_arena *scratch);

/* read.c. Where a run's weights come from. Without a path, they start at random. */
typedef struct {
    sbp_safetensors model, adapters;
} sbp_weight_files;

/* Those beside the config's `model.from`. Weights in a form that is not read are an error. */
sbp_status sbp_weights_open(sbp_safetensors *out, sbp_arena *arena, const sbp_config *config,
                            bool is_random, sbp_error *err);

/* Adds a reading for each part of every weight, also for those of other stages. The model's come
 * first, and `*of_model` gets their number. */
sbp_status sbp_weights_read(sbp_readings *readings, int *of_model, const sbp_executor *executor,
                            sbp_warnings *warnings, const sbp_config *config,
                            const sbp_weight_files *files, sbp_arena *scratch, sbp_error *err);

/* Sets this rank's shard from one stored tensor of its shape. */
void sbp_weights_fill(const sbp_executor *executor, const sbp_lasting *lasting,
                      sbp_reading *reading, sbp_arena *scratch);

/* Weights that are a checkpoint's have its checksums, unless another program saved them again. */
sbp_status sbp_weights_expect(sbp_readings *readings, const sbp_safetensors *file,
                              sbp_checkpoint_file kind, sbp_arena *scratch, sbp_error *err);

#endif
