/* How the files of transformers and PEFT hold a built-in model's parameters. A graph keeps what one
 * product makes for a head or a unit side by side, so that a range of rows is a range of those, and
 * it stacks the experts. A file may do neither. */
#ifndef SBP_MODELS_STORED_H
#define SBP_MODELS_STORED_H

#include "models/model.h"

typedef struct {
    const char *name;
    sbp_shape shape;
} sbp_file_part;

typedef struct {
    SBP_LIST(sbp_file_part) parts;
    bool has_experts_last; /* the first dimension is moved to the end, before all else */
    sbp_shape shape;       /* after that */
    /* Along `dim` the graph has groups, each of these sections. The file has all groups' first
     * sections, and then their second. */
    int dim, sections;
    int64_t section[3];
    bool is_apart; /* each section of each expert is a part */
} sbp_file_form;

sbp_file_form sbp_form_as_it_is(sbp_arena *arena, const char *name, const sbp_shape *shape);

/* The ways in which a file may have a tensor. The first is how it is saved. */
typedef SBP_LIST(sbp_file_form) sbp_file_forms;
sbp_file_forms sbp_forms_of(sbp_arena *arena, const sbp_model *model, const sbp_graph *graph,
                            const sbp_tensor *tensor);

/* Elements that follow each other in both. */
typedef struct {
    int part;
    int64_t first, count;
} sbp_file_run;

/* Where the element at `index` of the form's shape lies. */
sbp_file_run sbp_form_locate(const sbp_file_form *form, int64_t index);

/* Whether it is a buffer that old files have, and that transformers makes anew. */
bool sbp_stored_is_derived(const char *name);

#define SBP_PEFT_PREFIX "base_model.model."

#endif
