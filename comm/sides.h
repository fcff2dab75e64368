/* What transfer.c and packed.c share. */
#ifndef SBP_COMM_SIDES_H
#define SBP_COMM_SIDES_H

#include "comm/transfer.h"

/* Some rows of a packing: those of a list, or without one `count` from `first` on. */
typedef struct {
    const int32_t *list;
    int64_t first, count;
} sbp_row_set;

/* One direction of a step. */
typedef struct {
    sbp_shard shard;  /* this rank's; empty if it is outside the placement */
    sbp_shard *piece; /* by peer */
    int *first_like;  /* by peer: the first that gets the same piece */
    bool staged;      /* the pieces pass through scratch memory */
    int64_t staged_elements;
    /* Of a sparse tensor, as it was last aimed. */
    int64_t rows;
    sbp_row_set *piece_rows, own_rows;
} sbp_side;

struct sbp_transfer {
    sbp_comm *comm;
    sbp_step step;
    sbp_dtype dtype;
    int64_t element_bytes;
    int expert_dim; /* of a sparse tensor; else -1 */
    sbp_side out, in;
    sbp_shard own; /* what this rank copies itself, where no collective does it */
    bool idle;     /* it is outside the placement in which this step happens */
    sbp_exchange exchange;
    char *target, *staged; /* between begin and end */
};

/* A shard's columns; gates have one. */
static inline int64_t sbp_packed_width(const sbp_transfer *t, const sbp_shard *shard)
{
    return shard->shape.dims > t->expert_dim + 1 ? sbp_shard_row_length(shard) : 1;
}

/* Whether a piece of a sparse shard is all the rows of some experts. */
bool sbp_packed_is_contiguous(const sbp_transfer *t, const sbp_shard *piece,
                              const sbp_shard *shard);

/* Where a region lies: in a shard, or with NULL by itself. The rows are a sparse one's. */
typedef struct {
    const void *data;
    const sbp_shard *shard;
    sbp_row_set rows;
} sbp_copy_end;

void sbp_packed_copy(const sbp_transfer *t, sbp_copy_end to, sbp_copy_end from,
                     const sbp_shard *region);

#endif
