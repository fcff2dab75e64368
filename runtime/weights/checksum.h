/* A tensor's checksum is a sum over its elements, modulo 2^64: the bits of each as an fp32, times
 * an odd weight that depends on its place in the whole tensor. So the shards' sums add up to the
 * same under any layout, and a change of one element always shows. docs/plan-file.md has the
 * weights. */
#ifndef SBP_RUNTIME_WEIGHTS_CHECKSUM_H
#define SBP_RUNTIME_WEIGHTS_CHECKSUM_H

#include "comm/comm.h"
#include "formats/safetensors.h"
#include "runtime/checkpoint/state.h"

/* Of `count` elements, from number `first` on. */
uint64_t sbp_checksum_run(const float *values, int64_t first, int64_t count);

uint64_t sbp_checksum_stored(const sbp_stored *stored, const sbp_comm *comm);

/* What a rank has read of a stored tensor, in any number of shards. */
typedef struct {
    const sbp_stored *stored;
    uint64_t checksum, elements;
    const uint64_t *recorded; /* the whole tensor's, or NULL */
    uint64_t whole;           /* that checksum, once it is verified */
} sbp_reading;

typedef SBP_LIST(sbp_reading) sbp_readings;

/* Reads `count` elements, from number `first` on. */
void sbp_reading_take(float *out, sbp_reading *reading, int64_t first, int64_t count);

/* Gives each reading of `file` the checksum that `state` has for it, if any. */
void sbp_readings_expect(sbp_readings *readings, const sbp_safetensors *file, sbp_arena *scratch,
                         const sbp_training_state *state);

/* Collective. Checks that what the ranks have read adds up to the recorded checksums, or without
 * those to the tensors that rank 0 sees. `is_damaged` tells a fault of rank 0's file from a rank
 * that sees another. */
sbp_status sbp_readings_verify(bool *is_damaged, sbp_comm *comm, sbp_readings *readings,
                               sbp_error *err);

#endif
