/* One step of a route, as one rank runs it. */
#ifndef SBP_COMM_TRANSFER_H
#define SBP_COMM_TRANSFER_H

#include "comm/comm.h"
#include "comm/packing.h"

typedef struct sbp_transfer sbp_transfer;

/* Works out what this rank sends and receives. It is local, so that ranks can agree on a failure
 * before the first collective. Keeps no pointer to the route. */
sbp_status sbp_transfer_prepare(sbp_transfer **out, sbp_arena *arena, sbp_comm *comm,
                                const sbp_route *route, int step, bool is_background,
                                sbp_error *err);

/* Makes it a step of a sparse tensor whose experts are in `dim`. It must then be aimed before each
 * beginning, at the packings of its two shards. The lists that this makes take at most so many
 * entries of staging memory, for packings of at most so many rows. */
void sbp_transfer_pack(sbp_transfer *transfer, sbp_arena *arena, int dim);
int64_t sbp_transfer_list_entries(const sbp_transfer *transfer, int64_t held_rows,
                                  int64_t wanted_rows);
void sbp_transfer_aim(sbp_transfer *transfer, const sbp_packing *held, const sbp_packing *wanted,
                      int32_t *staged_lists);

/* What this rank needs of `to` and of `scratch`, which is at most what the step names. */
int64_t sbp_transfer_result_bytes(const sbp_transfer *transfer);
int64_t sbp_transfer_scratch_bytes(const sbp_transfer *transfer);

/* Collective: all ranks connect the same transfers, in the same order. */
sbp_status sbp_transfer_connect(sbp_transfer *transfer, sbp_error *err);

/* `from` and `to` are this rank's shards. They and `scratch` are apart, except that an all-reduce
 * may be in place. All are the transfer's until it has ended. */
sbp_status sbp_transfer_begin(sbp_transfer *transfer, void *to, const void *from, void *scratch,
                              sbp_error *err);
sbp_status sbp_transfer_end(sbp_transfer *transfer, sbp_error *err);

/* Whether its end may wait for other ranks. All ranks give the same answer. */
bool sbp_transfer_blocks(const sbp_transfer *transfer);

#endif
