/* What a format's mappings are written with. A mapping reads one node, and returns its first
 * output. */
#ifndef SBP_MODELS_IMPORT_MAPPING_H
#define SBP_MODELS_IMPORT_MAPPING_H

#include "models/import/importer.h"

typedef sbp_expr *sbp_mapper(sbp_importer *im);

/* A table of them is ended by a row without a mapper. The first row that has a node's type counts.
 */
typedef struct sbp_mapping {
    sbp_mapper *map;
    const char *types[8]; /* each with its domain before it; they may be globs */
    const char *op;       /* these three are for the mapper */
    const char *attribute;
    double value;
    bool updates; /* the node is a result in itself */
    int since;    /* the version of the file's ops before which the op meant something else */
} sbp_mapping;

#define SBP_MAP(mapper, ...) .map = (mapper), .types = {__VA_ARGS__}
#define SBP_ACTIVATION(name, ...) SBP_MAP(sbp_map_activation, __VA_ARGS__), .op = (name)
#define SBP_BINARY(name, ...) SBP_MAP(sbp_map_binary, __VA_ARGS__), .op = (name)

extern const sbp_mapping sbp_common_mappings[]; /* the types that every format spells alike */

/* Inputs. The first two pass an input's fault on. */
int sbp_in_count(const sbp_importer *im);
__attribute__((returns_nonnull)) sbp_expr *sbp_in(sbp_importer *im, int index);
sbp_expr *sbp_in_optional(sbp_importer *im, int index); /* NULL if it is left out */
sbp_expr *sbp_in_unchecked(sbp_importer *im, int index);
sbp_expr **sbp_in_range(sbp_importer *im, int first, int count);
sbp_numbers sbp_in_numbers(sbp_importer *im, int index); /* none, if it is left out */
sbp_shape sbp_in_shape(sbp_importer *im, int index);     /* that its numbers make */
double sbp_in_number(sbp_importer *im, int index, double fallback);

/* Attributes. One that is absent has the fallback, or no numbers. */
const sbp_attribute *sbp_get_attribute(const sbp_importer *im, const char *name);
double sbp_get(const sbp_importer *im, const char *name, double fallback);
bool sbp_is_set(const sbp_importer *im, const char *name); /* to a number other than 0 */
sbp_numbers sbp_get_list(const sbp_importer *im, const char *name);
const char *sbp_get_text(const sbp_importer *im, const char *name, const char *fallback);
bool sbp_get_is(const sbp_importer *im, const char *name,
                const char *text); /* in any letter case */

sbp_item sbp_get_item(const sbp_importer *im, const char *name, sbp_item fallback);
sbp_padding sbp_get_padding(const sbp_importer *im); /* from auto_pad */

/* An attribute that later versions of the op take as an input. */
sbp_numbers sbp_get_or_in(sbp_importer *im, const char *name, int index);

/* From inputs 1 to 3, and from the attributes that `mask` reads. */
sbp_strides sbp_get_strides(sbp_importer *im, uint64_t (*mask)(sbp_importer *im, const char *name));

/* Outputs after the first. */
int sbp_out_count(const sbp_importer *im);
bool sbp_out_is_named(const sbp_importer *im, int index);
void sbp_out(sbp_importer *im, int index, sbp_expr *value);
sbp_expr *sbp_out_all(sbp_importer *im, sbp_expr **values, int count); /* returns the first */
sbp_expr *sbp_out_made(sbp_importer *im, sbp_expr *first); /* all the outputs of its op */

/* Maps a branch or a function in the node's place. Its inputs are the node's from `first` on. */
sbp_expr *sbp_inline(sbp_importer *im, const sbp_file_graph *graph, int first);
const sbp_file_graph *sbp_function(sbp_importer *im, const char *name);

/* Whether the node's condition holds. It refuses one that is not known before the model runs. */
bool sbp_condition(sbp_importer *im, int index);

/* Mappers that formats share. They take their op from the row. The first two give that op's first
 * attribute the row's value, or the node's attribute that the row names, if the node has it. */
sbp_mapper sbp_map_unary, sbp_map_pair, sbp_map_activation, sbp_map_binary,
    sbp_map_swapped, /* Greater is Less, with its inputs swapped */
    sbp_map_identity, sbp_map_fold, sbp_map_select, sbp_map_shape, sbp_map_size, sbp_map_range,
    sbp_map_tile, sbp_map_loop, sbp_map_idle, sbp_map_clamp, sbp_map_clip, sbp_map_gelu,
    sbp_map_reduce, sbp_map_reshape, sbp_map_if, sbp_map_cast_like, sbp_map_cumsum, sbp_map_nonzero,
    sbp_map_squeeze, sbp_map_unsqueeze, sbp_map_expand, sbp_map_concat, sbp_map_scatter_nd,
    sbp_map_scatter_along, sbp_map_gather, sbp_map_one_hot, sbp_map_matmul;

/* Applies a definition to the node's inputs as they are, and gives all its outputs. */
sbp_expr *sbp_map_definition(sbp_importer *im, const sbp_op_def *def, const sbp_attrs *attrs,
                             const sbp_shape *to);

/* What the config's model.rules has for the node's type, or NULL. */
const sbp_op_def *sbp_own_rule(const sbp_importer *im);

#endif
