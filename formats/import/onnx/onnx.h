/* What ONNX's reader and its tables share. */
#ifndef SBP_FORMATS_IMPORT_ONNX_ONNX_H
#define SBP_FORMATS_IMPORT_ONNX_ONNX_H

#include "models/import/mapping.h"

extern const sbp_mapping sbp_onnx_arithmetic[], sbp_onnx_tensors[], sbp_onnx_layers[],
    sbp_onnx_fused[];

sbp_item sbp_onnx_item(int64_t data_type);

sbp_mapper sbp_onnx_gemm, sbp_onnx_conv;

#endif
