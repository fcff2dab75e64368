/* A tensor with a row for each token and expert, of which only those that routing chose are stored.
 * Its shape and layouts are those of the dense tensor, and its bytes and FLOPs a share of that. */
#ifndef SBP_LIBSBP_SPARSITY_H
#define SBP_LIBSBP_SPARSITY_H

#include <math.h>
#include <stdbool.h>

#include "sbp/layout.h"

typedef struct {
    int dim;          /* of the experts */
    double density;   /* the chosen share of the rows; 0 for a dense tensor */
    double imbalance; /* the rows of the fullest rank over the mean, where experts are split */
} sbp_sparsity;

static inline bool sbp_is_sparse(const sbp_sparsity *sparsity)
{
    return sparsity->density > 0;
}

/* On the fullest rank, whose shard has the shape `local`. At worst it gets all rows. */
static inline double sbp_stored_share(const sbp_sparsity *sparsity, const sbp_shape *whole,
                                      const sbp_shape *local)
{
    if (!sbp_is_sparse(sparsity))
        return 1;
    double parts = (double)whole->extent[sparsity->dim] / (double)local->extent[sparsity->dim];
    return fmin(1, sparsity->density * fmin(sparsity->imbalance, parts));
}

static inline int64_t sbp_stored_elements(const sbp_sparsity *sparsity, const sbp_shape *whole,
                                          const sbp_shape *local)
{
    int64_t dense = sbp_shape_elements(local);
    return sbp_is_sparse(sparsity)
               ? (int64_t)fmax(1, round((double)dense * sbp_stored_share(sparsity, whole, local)))
               : dense;
}

#endif
