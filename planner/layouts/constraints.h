/* What pins and no_reshard allow. Like a baseline, they only narrow the one search. */
#ifndef SBP_PLANNER_LAYOUTS_CONSTRAINTS_H
#define SBP_PLANNER_LAYOUTS_CONSTRAINTS_H

#include "planner/request.h"

/* The constraints on one tensor; NULL where there is none. */
typedef struct {
    const sbp_constraint *pin, *no_reshard;
    sbp_layout layout; /* of the pin, in its internal form */
    /* NULL, or where a parameter lies already: by station, and without axes where that is open. */
    sbp_layout *held;
} sbp_tensor_rules;

/* Matches the request's globs, and gives an entry for each tensor. */
sbp_status sbp_constraints_match(sbp_tensor_rules **out, sbp_arena *arena,
                                 const sbp_request *request, sbp_error *err);

/* The error for a glob that matches no parameter. It suggests the nearest. */
sbp_status sbp_glob_refuse(const sbp_graph *graph, const char *glob, const char *where,
                           sbp_error *err);

#endif
