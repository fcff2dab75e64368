/* The settings of a plan or a run, under the keys of docs/config.md. */
#ifndef SBP_CONFIG_H
#define SBP_CONFIG_H

#include "sbp/error.h"

typedef struct sbp_config sbp_config;

/* `path` is a YAML file, a LiBai config.yaml, a Hugging Face config.json or folder, a model file
 * (ONNX, a text GraphDef, OpenVINO IR), "-" for standard input, or NULL for an empty config. On
 * failure `*out` is NULL. */
SBP_API sbp_status sbp_config_create(sbp_config **out, const char *path, sbp_error *err);
SBP_API void sbp_config_free(sbp_config *config); /* accepts NULL */

/* Sets a dotted key to a YAML value: ("parallel.mesh", "[4, 2]"). */
SBP_API sbp_status sbp_config_set(sbp_config *config, const char *key, const char *value,
                                  sbp_error *err);

/* Fixes the layout in which the tensors that match `glob` are stored or produced. A layout of
 * "auto" removes the pin of that glob. */
SBP_API sbp_status sbp_config_pin(sbp_config *config, const char *glob, const char *layout,
                                  sbp_error *err);

/* Fails if writing to `path` would replace the config's own file, one that it names, a file of its
 * model's folder, or one of a checkpoint. */
SBP_API sbp_status sbp_config_check_output(const sbp_config *config, const char *path,
                                           sbp_error *err);

/* A search calls it often, with a line on what it is doing. The line holds only during the call. */
typedef void sbp_progress(void *context, const char *line);
SBP_API void sbp_config_watch(sbp_config *config, sbp_progress *progress, void *context);

/* While this is set, a search of the config ends as soon as it has a plan, and gives the best so
 * far with a warning. It may be called from any thread, a signal handler or the watcher. */
SBP_API void sbp_config_interrupt(sbp_config *config, int is_interrupted);

#endif
