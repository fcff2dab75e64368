/* What each rank ran and when, in the first steps of a run. Rank 0 gathers it after each. */
#ifndef SBP_RUNTIME_TRACE_H
#define SBP_RUNTIME_TRACE_H

#include "comm/comm.h"
#include "planner/plan.h"

typedef struct {
    int64_t start_ns, stop_ns; /* since the ranks met before the first step */
    int32_t instruction, micro_batch;
} sbp_span;

/* One rank's step. */
typedef struct {
    int64_t step, start_ns, stop_ns;
    int64_t spans; /* that it ran; the first `capacity` are kept */
    sbp_span span[];
} sbp_traced_step;

typedef struct {
    sbp_comm *comm;
    int steps, most_steps;
    int64_t capacity;
    double origin_s;
    sbp_traced_step *own;
    char *gathered; /* on rank 0: each step of each rank */
} sbp_trace;

/* Local. It allocates all that it will need. */
sbp_trace sbp_trace_of(sbp_arena *arena, sbp_comm *comm, const sbp_plan *plan, int steps);

static inline bool sbp_trace_has_room(const sbp_trace *trace)
{
    return trace->steps < trace->most_steps;
}

/* The two ends of a step are collective. Times are MPI_Wtime()'s, and what is added ends now. */
sbp_status sbp_trace_begin_step(sbp_trace *trace, sbp_error *err);
void sbp_trace_add(sbp_trace *trace, int instruction, int64_t micro_batch, double start_s);
sbp_status sbp_trace_end_step(sbp_trace *trace, int64_t step, double start_s, sbp_error *err);

/* On rank 0, in Chrome's trace event format. */
void sbp_trace_write(FILE *out, const sbp_trace *trace, const sbp_plan *plan);

#endif
