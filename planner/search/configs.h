/* The ways to lay a step over a cluster, before any layout is chosen. */
#ifndef SBP_PLANNER_SEARCH_CONFIGS_H
#define SBP_PLANNER_SEARCH_CONFIGS_H

#include "planner/request.h"
#include "sbp/config.h"

typedef struct {
    int stages;
    sbp_mesh mesh;
    int64_t accumulation;
} sbp_parallel;

/* Which of a request's settings are only a start, and how to go beyond them. */
typedef struct {
    bool mesh, stages, accumulation; /* the stages are open only if the mesh is */
    /* Both may be NULL, the first unless the accumulation is open. */
    sbp_status (*build)(const sbp_graph **out, const void *model, sbp_arena *arena,
                        int64_t accumulation, sbp_error *err);
    const void *model;
    sbp_progress *progress;
    void *progress_context;
} sbp_scope;

/* A frame, with a hand strategy that suits it. */
typedef struct {
    sbp_parallel frame;
    sbp_strategy strategy;
    int data_parts; /* into which it splits the batch */
} sbp_draft;

typedef SBP_LIST(sbp_draft) sbp_drafts;

/* Those of one mesh and strategy follow each other. */
sbp_drafts sbp_drafts_of(sbp_arena *arena, const sbp_request *request, const sbp_scope *scope);

/* Whether the frame has room for so many chunks a stage, and the request allows them. */
bool sbp_parallel_interleaves(const sbp_parallel *frame, const sbp_request *request,
                              int interleave);

sbp_parallel sbp_parallel_of(const sbp_request *request);
bool sbp_parallel_equal(const sbp_parallel *a, const sbp_parallel *b);

/* "4 stages of mesh 8x2, interleave 2, 16 micro-batches" */
sbp_text sbp_parallel_text(const sbp_parallel *frame, int interleave);

/* The request in another frame. Its graph lives in `arena`, unless it is the request's own. */
sbp_status sbp_request_in(sbp_request *out, sbp_arena *arena, const sbp_request *request,
                          const sbp_scope *scope, const sbp_parallel *frame, sbp_error *err);

void sbp_scope_tell(const sbp_scope *scope, const char *format, ...) SBP_PRINTF(2);

#endif
