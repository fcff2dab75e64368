/* What ONNX's reader and its tables share. */
#ifndef SBP_MODELS_IMPORT_ONNX_ONNX_H
#define SBP_MODELS_IMPORT_ONNX_ONNX_H

#include "models/import/mapping.h"

extern const sbp_mapping sbp_onnx_arithmetic[], sbp_onnx_tensors[], sbp_onnx_layers[],
    sbp_onnx_fused[];

typedef struct {
    sbp_bytes model;              /* without the raw data of its graph's initializers, */
    SBP_LIST(sbp_bytes) raw_data; /* which is here, for each of them */
} sbp_onnx_parts;

bool sbp_onnx_split(sbp_onnx_parts *out, sbp_arena *arena, sbp_bytes model); /* false if damaged */

sbp_item sbp_onnx_item(int64_t data_type);

sbp_mapper sbp_onnx_gemm, sbp_onnx_conv;

#endif
