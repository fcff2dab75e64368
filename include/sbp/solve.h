/* The solver on its own, for a compiler that has its own tables. A problem is to pick one choice
 * for each node so that the costs of nodes and edges add up to the least, while the nodes that are
 * live at any one time use no more than a limit. */
#ifndef SBP_SOLVE_H
#define SBP_SOLVE_H

#include <stdbool.h>

#include "sbp/plan.h"

typedef struct sbp_problem sbp_problem;

/* Costs are never negative. A choice or a pair that costs this much or more is not allowed. */
#define SBP_FORBIDDEN INT64_C(1000000000000000000)

#define SBP_NO_LIMIT INT64_C(-1)

typedef struct {
    int choices;
    const int64_t *cost;
    const int64_t *usage; /* under each choice, or NULL for none, */
    int64_t begin, end;   /* held over this half-open interval */
} sbp_node;

/* On failure `*out` is NULL. */
SBP_API sbp_status sbp_problem_create(sbp_problem **out, int64_t usage_limit, sbp_error *err);

/* Reads the format of the IOPDDL contest, plain or gzip, from `path`, or standard input for "-". */
SBP_API sbp_status sbp_problem_read(sbp_problem **out, const char *path, sbp_error *err);
SBP_API void sbp_problem_free(sbp_problem *problem); /* accepts NULL */

/* Nodes are numbered from 0 as they are added. An edge's cost for choices x and y is
 * cost[x * choices of `second` + y], and edges between the same nodes add up. Both functions copy
 * the arrays, and keep equal ones once. A failure leaves the problem as it was. */
SBP_API sbp_status sbp_problem_add_node(sbp_problem *problem, const sbp_node *node, sbp_error *err);
SBP_API sbp_status sbp_problem_add_edge(sbp_problem *problem, int first, int second,
                                        const int64_t *cost, sbp_error *err);

/* high * 2^64 + low */
typedef struct {
    uint64_t high, low;
} sbp_wide;

/* The library makes these, and may add fields at the end. */
typedef struct {
    bool found;
    sbp_wide cost;
    sbp_wide lower_bound; /* no feasible choice costs less; equal to `cost`, it proves the best */
    double seconds;
    int nodes;
    const int *choices;
    int64_t peak_usage; /* INT64_MAX if it is more */
} sbp_answer;

typedef struct {
    unsigned version;
    double seconds; /* 0: no limit in time */
    /* The most to do on each thread, in additions; 0: no limit. With one thread and no limit in
     * time, the same problem always gets the same answer. */
    int64_t work;
    int threads; /* 0: one for each core that the process may use */
    /* Called on the caller's thread, about 20 times a second. To return false ends the search.
     * `choices` and `peak_usage` are not filled in. */
    bool (*watch)(void *context, const sbp_answer *so_far);
    void *context;
} sbp_solve_options;
#define SBP_SOLVE_OPTIONS_INIT                                                                     \
    {                                                                                              \
        1, 60, 0, 0, NULL, NULL                                                                    \
    }

/* Searches until the answer is proved the best or an option ends it. Returns SBP_ERR_INFEASIBLE if
 * no feasible choice exists, and SBP_ERR_UNSOLVED if none was found. On failure `*out` is NULL.
 * `opts` may be NULL. Several threads may solve one problem at once. */
SBP_API sbp_status sbp_problem_solve(sbp_answer **out, const sbp_problem *problem,
                                     const sbp_solve_options *opts, sbp_error *err);
SBP_API void sbp_answer_free(sbp_answer *answer); /* accepts NULL */

/* TEXT is a summary, without the choices. One that is still in progress takes a single line. */
SBP_API sbp_status sbp_answer_write(FILE *out, const sbp_answer *answer, sbp_format format,
                                    sbp_error *err);

#endif
