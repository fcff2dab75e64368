/* The state of an import, and what its files share. */
#ifndef SBP_MODELS_IMPORT_IMPORTER_H
#define SBP_MODELS_IMPORT_IMPORTER_H

#include "models/import/compose.h"
#include "models/import/import.h"

/* A graph that is being walked: the file's own, a branch, or one call of a function. */
typedef struct sbp_import_scope {
    const sbp_file_graph *graph;
    sbp_map slots;                  /* by tensor */
    struct sbp_import_scope *outer; /* whose tensors a branch sees too */
    const struct sbp_run *caller;
    const char *prefix; /* that makes its tensors' names unique */
    int depth;
} sbp_import_scope;

typedef struct {
    sbp_expr *expr;      /* NULL until it is made */
    struct sbp_run *run; /* that makes it */
} sbp_scope_slot;

/* One node, in one scope. */
typedef struct sbp_run {
    const sbp_file_node *node;
    sbp_import_scope *scope;
    const struct sbp_mapping *mapping; /* NULL if there is none */
    sbp_expr **output;
    SBP_LIST(struct sbp_run *) needs;
    const char *mismatch;                     /* with what the file records */
    sbp_origin *origin;                       /* once it has an op in the graph */
    const sbp_implementation *implementation; /* of its ops, where its mapping knows that */
    int next_input;
    bool is_started, is_needed;
    bool is_dead; /* all of it, and not only one output, lies in a branch that is not taken */
} sbp_run;

typedef SBP_LIST(sbp_run *) sbp_runs;

struct sbp_importer {
    sbp_arena *arena, *keep; /* the import's own, and the graph's */
    const sbp_model_file *file;
    const sbp_import_options *options;
    sbp_map mappings, attrs, symbols;
    sbp_import_scope top;
    sbp_runs runs, updates;
    sbp_applications applications; /* in the order in which they were made */
    bool has_weights;              /* that the file declares */
    bool is_reshaped; /* the config changes a fixed dimension, so the file's records are stale */

    int records, visits;
    sbp_run *run; /* that is being mapped */
    jmp_buf *exit;
    const sbp_fault *fault;
};

sbp_scope_slot *sbp_importer_slot(const sbp_import_scope *scope,
                                  const char *tensor); /* may be NULL */

/* Calls `work`, and returns the fault with which it unwinds, or NULL. */
const sbp_fault *sbp_importer_try(sbp_importer *im, void (*work)(sbp_importer *, void *),
                                  void *context);
_Noreturn void sbp_importer_unwind(sbp_importer *im, const sbp_fault *fault);

/* walk.c: maps every node of the file. */
sbp_status sbp_importer_walk(sbp_importer **out, sbp_arena *arena, sbp_arena *keep,
                             const sbp_model_file *file, const sbp_import_options *options,
                             sbp_error *err);

/* inputs.c */
sbp_status sbp_inputs_check(sbp_importer *im, sbp_error *err); /* and learns the symbols */
sbp_expr *sbp_inputs_make(sbp_importer *im, const char *name);
sbp_status sbp_inputs_refuse(const sbp_importer *im, sbp_error *err); /* says what to type */
bool sbp_record_resolve(sbp_shape *out, const sbp_importer *im, const sbp_record *record);
bool sbp_symbol_is_batch(const char *symbol); /* accepts NULL */
sbp_text sbp_record_text(const sbp_record *record);

/* unknown.c: the outputs of a node that no mapping suits, for the sbp_fault `why`. */
void sbp_map_unknown(sbp_importer *im, void *why);

/* results.c: the tensors that a step computes, and the nodes that they need. */
typedef struct {
    const char *name;
    sbp_expr *expr;
} sbp_result;

typedef struct {
    SBP_LIST(sbp_result) outputs, updates;
    sbp_expr *loss;
    const char *warning; /* may be NULL */
} sbp_results;

sbp_status sbp_results_find(sbp_results *out, sbp_importer *im, sbp_error *err);

#endif
