/* The readers of model files. Each leaves nodes (file.h), and the tables that map them.
 * They get a file that has its path, and may point into `bytes`. */
#ifndef SBP_MODELS_IMPORT_MODEL_FILE_H
#define SBP_MODELS_IMPORT_MODEL_FILE_H

#include "models/import/file.h"

typedef sbp_status sbp_model_reader(sbp_model_file *file, sbp_arena *arena, sbp_bytes bytes,
                                    sbp_error *err);

sbp_model_reader sbp_onnx_read, sbp_graphdef_read, sbp_openvino_read, sbp_torch_read;

/* Whether the name is that of a model file, also of a kind that can only be refused. */
bool sbp_is_model_path(const char *path);
bool sbp_is_model_content(sbp_bytes bytes);

/* `piped` is the content of standard input, or NULL to read `path`. */
sbp_status sbp_model_file_read(const sbp_model_file **out, sbp_arena *arena, const char *path,
                               const sbp_bytes *piped, sbp_error *err);

#endif
