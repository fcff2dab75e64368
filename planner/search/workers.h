/* Runs a search's jobs on all cores. They are handed back in the order in which they were started,
 * and a job reads nothing that changes while it runs. So the search takes the same course on any
 * number of cores. */
#ifndef SBP_PLANNER_SEARCH_WORKERS_H
#define SBP_PLANNER_SEARCH_WORKERS_H

#include "planner/request.h"

#define SBP_MOST_JOBS 32 /* that are started and not handed back */

typedef struct sbp_workers sbp_workers;
typedef void sbp_job(void *context);

/* The request is told of progress, and only ever on the caller's thread. */
sbp_workers *sbp_workers_new(sbp_arena *arena, const sbp_request *request);

/* What its lines of progress start with from now on. */
void sbp_workers_label(sbp_workers *workers, sbp_text label);

/* The job may allocate only inside `own`, which is from sbp_arena_apart(). */
void sbp_workers_start(sbp_workers *workers, sbp_job *job, void *context, sbp_arena *own);
int sbp_workers_pending(const sbp_workers *workers);

/* Waits for the oldest job, repeating `line` meanwhile, and returns its context. If that job ran
 * out of memory, so does the caller. */
void *sbp_workers_finish(sbp_workers *workers, const char *line);

/* Drops the jobs that have not begun, and waits for the others. Call it before any job's arena is
 * freed, also after running out of memory. */
void sbp_workers_end(sbp_workers *workers);

#endif
