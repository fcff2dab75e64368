/* What the IR's reader and its tables share. An attribute that is a type holds its sbp_item. */
#ifndef SBP_MODELS_IMPORT_OPENVINO_OPENVINO_H
#define SBP_MODELS_IMPORT_OPENVINO_OPENVINO_H

#include "models/import/mapping.h"

extern const sbp_mapping sbp_openvino_arithmetic[], sbp_openvino_tensors[], sbp_openvino_layers[];

#endif
