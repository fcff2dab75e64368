/* A model file as its reader leaves it: nodes that name their tensors, in any order. Every format
 * is read into this, so that shapes are inferred and folded in one place. */
#ifndef SBP_MODELS_IMPORT_FILE_H
#define SBP_MODELS_IMPORT_FILE_H

#include "formats/file.h"
#include "libsbp/graph.h"

typedef struct {
    int count;
    double *at;
} sbp_numbers;

typedef SBP_LIST(const char *) sbp_names;

/* How a file stores an element, in little-endian order. */
typedef enum {
    SBP_ITEM_FP32,
    SBP_ITEM_FP16,
    SBP_ITEM_BF16,
    SBP_ITEM_FP64,
    SBP_ITEM_BOOL,
    SBP_ITEM_INT8,
    SBP_ITEM_UINT8,
    SBP_ITEM_INT16,
    SBP_ITEM_UINT16,
    SBP_ITEM_INT32,
    SBP_ITEM_UINT32,
    SBP_ITEM_INT64,
    SBP_ITEM_UINT64,
    SBP_ITEM_PACKED, /* numbers of 8 bits or fewer that are not read */
    SBP_ITEM_OTHER   /* no number: a string, a handle */
} sbp_item;

int sbp_item_bytes(sbp_item item);
sbp_dtype sbp_item_type(sbp_item item); /* that stands for it in a plan */

typedef struct {
    sbp_shape shape;
    sbp_item item, encoding; /* what the elements are, and how `data` has them */
    const void *data;
    int64_t count;       /* in `data`; the last stands for all that follow it */
    const char *absence; /* why there are no values, or NULL */
} sbp_file_tensor;

double sbp_file_tensor_at(const sbp_file_tensor *stored, int64_t index);

/* What the file says of a tensor. */
typedef struct {
    bool has_item, has_shape;
    sbp_item item;
    sbp_shape shape;                  /* -1 is dynamic */
    const char *symbol[SBP_MAX_DIMS]; /* of a dynamic dimension, or NULL */
    sbp_role role[SBP_MAX_DIMS];
} sbp_record;

typedef struct sbp_file_graph sbp_file_graph;

enum { SBP_MOST_ATTRIBUTES = 1024 }; /* of a node */

typedef struct {
    const char *name;
    const char *text; /* may be NULL, as may the pointers below */
    sbp_numbers numbers;
    const sbp_file_tensor *tensor;
    const sbp_file_graph *graph;
    const char *reference; /* in a function: the caller's attribute that it stands for */
} sbp_attribute;

typedef enum {
    SBP_FILE_OP,
    SBP_FILE_INPUT,
    SBP_FILE_WEIGHT,   /* floats, more than one; or else it is a constant */
    SBP_FILE_CONSTANT, /* or a weight, in a file that declares none */
    SBP_FILE_VARIABLE, /* a weight of any shape, which ops may update */
    SBP_FILE_SLOT      /* the same, of an optimizer */
} sbp_file_kind;

typedef struct {
    sbp_file_kind kind;
    const char *name, *type;
    const char *domain;        /* NULL for the format's own ops */
    int line;                  /* 0 if it has none */
    sbp_names inputs, outputs; /* "" where one is left out */
    sbp_names after; /* tensors whose branch it belongs to, though it does not read them */
    SBP_LIST(sbp_attribute) attributes;
    const sbp_file_tensor *stored;
    int layer;      /* that the file puts it in, from 1; or 0 */
    bool is_frozen; /* of a weight */
} sbp_file_node;

struct sbp_file_graph {
    SBP_LIST(sbp_file_node) nodes;
    sbp_names inputs; /* of a branch or a function, which its caller gives */
    sbp_names outputs;
    sbp_map records;        /* by tensor */
    sbp_file_node defaults; /* of a function: the attributes that its caller may leave out */
};

typedef struct sbp_model_file {
    const char *path;                          /* for messages */
    const char *format;                        /* "onnx" */
    const struct sbp_mapping *const *mappings; /* tables, ended by NULL; see mapping.h */
    int64_t version;                           /* of the format's ops */
    sbp_file_graph graph;
    sbp_names side_files; /* that hold its weights */
    sbp_map functions;    /* graphs, by name */
    /* A format that names no results offers the tensors that nothing reads. Those that no input
     * changes are passed over, and so are the spare ones if the graph updates its weights. */
    bool guesses_outputs;
    sbp_names spare_outputs;
    bool is_typed; /* by a person: every node must be right, and the plan's precision holds */
    /* Of a PyTorch module: it names its loss, its types hold, and all its weights are planned. */
    bool is_module;
    const char *loss; /* or NULL */
} sbp_model_file;

/* For readers. The first three give a zeroed place, which holds until the next of its kind. */
sbp_file_node *sbp_file_add_node(sbp_arena *arena, sbp_file_graph *graph, sbp_file_kind kind,
                                 const char *type, const char *name);
sbp_attribute *sbp_file_add_attribute(sbp_arena *arena, sbp_file_node *node, const char *name);
sbp_record *sbp_file_add_record(sbp_arena *arena, sbp_file_graph *graph, const char *tensor);
const sbp_record *sbp_file_record(const sbp_file_graph *graph, const char *tensor); /* never NULL */
const sbp_attribute *sbp_file_attribute(const sbp_file_node *node, const char *name);

sbp_numbers sbp_numbers_new(sbp_arena *arena, int64_t count);

/* Bytes that are not UTF-8, and control characters, become "?". */
const char *sbp_name_copy(sbp_arena *arena, const char *name);

/* A number from a file as an integer, far enough from overflow to add and subtract two. */
int64_t sbp_whole(double number);

/* The ending that a model file with this content has, or "". */
const char *sbp_content_ending(sbp_bytes bytes);

#endif
