/* Running on MPI ranks: reshards and training. Link with sbp_run.
 * Every function here is collective: all ranks of the communicator call it, in the same order.
 * The _create functions succeed on all ranks or fail on all, with the same message. */
#ifndef SBP_RUN_H
#define SBP_RUN_H

#include <mpi.h>

#include "sbp/plan.h"

typedef struct sbp_comm sbp_comm;
typedef struct sbp_reshard sbp_reshard;
typedef struct sbp_trainer sbp_trainer;

/* Works on a duplicate of `ranks`. Free it after all that was made from it, before MPI_Finalize. */
SBP_API sbp_status sbp_comm_create(sbp_comm **out, MPI_Comm ranks, sbp_error *err);
SBP_API void sbp_comm_free(sbp_comm *comm); /* accepts NULL */

/* Returns SBP_OK if `status` is SBP_OK on every rank. Otherwise every rank gets the status and the
 * message of the lowest rank that failed. */
SBP_API sbp_status sbp_comm_agree(sbp_comm *comm, sbp_status status, sbp_error *err);

/* Prepares `route`, whose mesh has as many devices as `comm` has ranks. Keeps no pointer to it. */
SBP_API sbp_status sbp_reshard_create(sbp_reshard **out, sbp_comm *comm, const sbp_route *route,
                                      sbp_error *err);
SBP_API void sbp_reshard_free(sbp_reshard *reshard); /* accepts NULL */

/* `from` and `to` are this rank's shards, sized as sbp_shard_find() says. They do not overlap. */
SBP_API sbp_status sbp_reshard_run(sbp_reshard *reshard, void *to, const void *from,
                                   sbp_error *err);

typedef struct {
    int64_t step; /* from 1 */
    double loss;
    double grad_norm; /* before clipping */
    double lr;
    double seconds;
    int64_t peak_bytes; /* the device memory that this rank allocated */
} sbp_metrics;

/* Loads the config's model and batch. Runs the plan file at `plan_path`; with NULL, plans first. */
SBP_API sbp_status sbp_trainer_create(sbp_trainer **out, sbp_comm *comm, const sbp_config *config,
                                      const char *plan_path, sbp_error *err);
SBP_API void sbp_trainer_free(sbp_trainer *trainer); /* accepts NULL */

/* These two are local. The plan is borrowed. */
SBP_API const sbp_plan *sbp_trainer_plan(const sbp_trainer *trainer);
SBP_API int64_t sbp_trainer_steps_left(const sbp_trainer *trainer);

/* One optimizer step. A loss or gradient norm that is not finite gives SBP_ERR_DIVERGED on every
 * rank, and leaves the weights as they were. */
SBP_API sbp_status sbp_trainer_step(sbp_metrics *out, sbp_trainer *trainer, sbp_error *err);

#endif
