/* A checkpoint holds whole logical tensors in safetensors files, so it knows nothing of the mesh.
 * Every rank writes and reads its own shards, in place. docs/plan-file.md has the format. */
#ifndef SBP_RUNTIME_CHECKPOINT_CHECKPOINT_H
#define SBP_RUNTIME_CHECKPOINT_CHECKPOINT_H

#include "runtime/trainer.h"
#include "runtime/weights/weights.h"

/* Collective. On failure the folder is as it was. */
sbp_status sbp_checkpoint_save(const sbp_trainer *trainer, sbp_error *err);

/* On rank 0: about what a save takes on disk, and its largest file. */
int64_t sbp_checkpoint_bytes(int64_t *largest_bytes, const sbp_trainer *trainer);

typedef struct {
    const char *path;
    sbp_training_state state;
    sbp_safetensors tensors[SBP_FILES]; /* without a path where it has none */
    sbp_tokenizer_files tokenizer;      /* with all the other small files */
} sbp_checkpoint;

/* Local. It verifies all but the files of tensors. */
sbp_status sbp_checkpoint_open(sbp_checkpoint *out, sbp_arena *arena, const char *path,
                               sbp_error *err);

/* Local. Their tensors come first, since a name tells more than a header does. */
sbp_status sbp_checkpoint_verify_headers(const sbp_checkpoint *checkpoint, sbp_error *err);

/* Collective. Adds to the message of a damaged checkpoint which one beside it is whole. */
sbp_status sbp_checkpoint_advise(sbp_comm *comm, sbp_arena *scratch, const char *damaged,
                                 sbp_error *err);

/* Both are local. The first refuses a checkpoint of another model or optimizer than the config's,
 * whose model is NULL for a caller's graph. The second restores all but the weights. */
sbp_status sbp_checkpoint_check_model(const sbp_checkpoint *checkpoint, const sbp_config *config,
                                      const sbp_model *model, sbp_arena *scratch, sbp_error *err);
sbp_status sbp_checkpoint_restore(sbp_readings *readings, sbp_trainer *trainer,
                                  const sbp_checkpoint *checkpoint, sbp_arena *scratch,
                                  sbp_error *err);

/* handed_on.c: on rank 0, sets the trainer's `handed_on` from its tokenizer, and from the
 * checkpoint that it resumes, or else with NULL from the folder of model.from. */
sbp_status sbp_handed_on_read(sbp_trainer *trainer, const sbp_config *config,
                              const sbp_checkpoint *resumed, bool has_weights, sbp_error *err);

/* saving.c: where and when a run saves. Collective. Claims the folder, and refuses one that is too
 * small or not shared. `resumed` is the checkpoint that the run goes on from, or NULL. */
sbp_status sbp_saving_start(sbp_trainer *trainer, const char *folder, const char *resumed,
                            sbp_error *err);

/* Collective. The same, in a new folder in the working one. */
sbp_status sbp_saving_start_anew(sbp_trainer *trainer, sbp_error *err);

/* Both are rank 0's to decide, by its clock. */
bool sbp_saving_is_long(const sbp_trainer *trainer);
sbp_status sbp_saving_is_time(bool *out, sbp_trainer *trainer);

/* What the configs of transformers and PEFT are written from. */
typedef struct {
    const sbp_model *model;
    const sbp_graph *graph;
    const sbp_config *config;
    const sbp_tokenizer *tokenizer;
    const sbp_value *source; /* the config.json that the run starts from, or a null value */
    const char *base;        /* the path of the weights under adapters, or NULL */
    sbp_arena *scratch;
} sbp_model_source;

/* t5_config.c, causal_config.c and adapter_config.c. */
void sbp_t5_config_write(FILE *out, const sbp_model_source *from);
void sbp_causal_config_write(FILE *out, const sbp_model_source *from);
void sbp_adapter_config_write(FILE *out, const sbp_model_source *from);

/* Refuses a folder of adapters that are not of this rank and scale. */
sbp_status sbp_adapter_config_check(sbp_arena *scratch, const char *folder, const sbp_lora *lora,
                                    sbp_error *err);

/* config_values.c. The last says whether a source's key is written again: not one that tells of its
 * own files or class. */
void sbp_config_write_float(sbp_json *json, const char *key, double number);
void sbp_config_write_value(sbp_json *json, const char *key, const sbp_value *value);
bool sbp_config_key_is_kept(const char *key);

/* "d_ff is 48 there and 64 here, ..."; "" if they are the same model. Dropout and the scale of
 * fresh weights are no part of that. */
sbp_text sbp_t5_differences(const sbp_t5 *there, const sbp_t5 *here);
sbp_text sbp_causal_differences(sbp_arena *scratch, const sbp_config *there,
                                const sbp_config *here);

#endif
