/* Runs a function on several threads. */
#ifndef SBP_PLANNER_SOLVER_TEAM_H
#define SBP_PLANNER_SOLVER_TEAM_H

#include <pthread.h>
#include <stdatomic.h>

#include "libsbp/base/arena.h"

typedef void sbp_team_work(void *context, sbp_arena *arena, int index);

/* Member 0 runs on the caller's thread, and each other on a new one that takes no signals. Each has
 * an arena of its own. Members past the `least` are left out if threads run out. If one of those
 * cannot start, or any runs out of memory, `*stop` is set, and once all have ended `arena` unwinds.
 */
void sbp_team_run(sbp_arena *arena, int least, int members, sbp_team_work *run, void *context,
                  atomic_bool *stop);

/* One that takes no signals. Returns whether it has started. */
bool sbp_thread_start(pthread_t *thread, void *(*run)(void *), void *context);

/* The cores that this process may use. */
int sbp_team_cores(void);

#endif
