/* From a model file to a graph. */
#ifndef SBP_MODELS_IMPORT_IMPORT_H
#define SBP_MODELS_IMPORT_IMPORT_H

#include "models/import/file.h"

/* An entry of model.inputs: an input's shape, or the extent of a named dimension. */
typedef struct {
    const char *name, *where;
    sbp_shape shape;
    bool is_number;
} sbp_given_input;

typedef struct {
    SBP_LIST(sbp_given_input) inputs;
    sbp_names outputs; /* in place of the file's */
    const char *outputs_where;
    bool trains;
    const char *loss, *training_where; /* without a loss, one is made from the outputs */
    bool has_precision;
    sbp_dtype precision;
    double imbalance; /* of a module's experts */
    sbp_map rules;    /* definitions that live as long as the graph, by op type */
} sbp_import_options;

typedef struct {
    const char *name;
    sbp_shape shape;
    sbp_dtype dtype;
} sbp_port;

typedef struct sbp_import {
    sbp_graph *graph;
    sbp_words warnings;
    SBP_LIST(sbp_port) inputs, outputs;
    int nodes, folded; /* the file's ops; those that a step needs and that leave no op behind */
    SBP_LIST(sbp_origin) left_out; /* those that it does not need */
    int records;                   /* of shapes, that were compared with the inferred ones */
} sbp_import;

/* Keeps no pointer into the file. The graph has no layers and no fused ops yet. */
sbp_status sbp_import_graph(sbp_import *out, sbp_arena *arena, const sbp_model_file *file,
                            const sbp_import_options *options, sbp_error *err);

#endif
