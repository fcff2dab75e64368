/* What the GraphDef's reader and its tables share. An attribute that is a type holds its sbp_item.
 */
#ifndef SBP_MODELS_IMPORT_GRAPHDEF_GRAPHDEF_H
#define SBP_MODELS_IMPORT_GRAPHDEF_GRAPHDEF_H

#include "formats/tree.h"
#include "models/import/mapping.h"

extern const sbp_mapping sbp_graphdef_arithmetic[], sbp_graphdef_tensors[], sbp_graphdef_layers[],
    sbp_graphdef_state[];

/* values.c: the messages that attributes hold. */
sbp_item sbp_graphdef_item(const char *type);
sbp_status sbp_graphdef_shape(sbp_record *out, const sbp_tree *shape, sbp_error *err);
sbp_status sbp_graphdef_attribute(sbp_attribute *out, sbp_arena *arena, const sbp_tree *value,
                                  sbp_error *err);

#endif
