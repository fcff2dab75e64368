/* What the reader of an exported PyTorch module and its table share.
 *
 * sbp.torch.apply runs each node's own ATen call on a rank's shards. So a node becomes exactly one
 * op, which says how that call may be split and what it costs. */
#ifndef SBP_MODELS_IMPORT_TORCH_TORCH_H
#define SBP_MODELS_IMPORT_TORCH_TORCH_H

#include "models/import/mapping.h"

extern const sbp_mapping sbp_aten_mappings[];

#endif
