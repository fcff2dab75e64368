/* Ranks that were started differently would train on without a sign, or wait for each other. */
#ifndef SBP_RUNTIME_SAMENESS_H
#define SBP_RUNTIME_SAMENESS_H

#include "comm/comm.h"
#include "formats/file.h"
#include "models/families/t5_batch.h"

/* Collective. Names the first rank that differs from rank 0, and the key or the option. */
sbp_status sbp_ranks_compare(sbp_comm *comm, const sbp_config *config,
                             const sbp_trainer_options *options, sbp_error *err);

/* Collective, for a fixed batch, which each rank reads for itself. */
sbp_status sbp_batch_compare(sbp_comm *comm, const sbp_batch *batch, sbp_error *err);

/* Local. Only rank 0 needs the plan file, but a rank that sees one must see the same. */
sbp_status sbp_plan_compare_copy(sbp_arena *scratch, const char *path, sbp_bytes first_ranks,
                                 sbp_error *err);

#endif
