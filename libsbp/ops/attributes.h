/* The attributes that ops' definitions share with their kernels. Attention has its own header. */
#ifndef SBP_LIBSBP_OPS_ATTRIBUTES_H
#define SBP_LIBSBP_OPS_ATTRIBUTES_H

#include <math.h>

#include "libsbp/op.h"

enum { SBP_NORM_EPSILON, SBP_NORM_OFFSET };

enum { SBP_GLU_FUNCTION, SBP_GLU_LIMIT, SBP_GLU_ALPHA };
enum { SBP_GLU_SILU, SBP_GLU_GELU, SBP_GLU_GELU_NEW, SBP_GLU_RELU, SBP_GLU_RELU2, SBP_GLU_CLAMPED };

enum {
    SBP_ROUTE_TOP_K,
    SBP_ROUTE_SCORING,
    SBP_ROUTE_NORMALIZE,
    SBP_ROUTE_SCALE,
    SBP_ROUTE_GROUPS,
    SBP_ROUTE_TOP_GROUPS,
    SBP_ROUTE_IMBALANCE
};
enum { SBP_BY_SOFTMAX, SBP_BY_SIGMOID };

enum {
    SBP_ROTARY_THETA,
    SBP_ROTARY_INTERLEAVED,
    SBP_ROTARY_FIRST,
    SBP_ROTARY_DEPTH,
    SBP_ROTARY_GAIN
};

/* What is turned of a head of this `depth`. */
static inline int64_t sbp_rotary_depth(const double *attr, int64_t depth)
{
    return attr[SBP_ROTARY_DEPTH] > 0 ? (int64_t)attr[SBP_ROTARY_DEPTH]
                                      : depth - (int64_t)attr[SBP_ROTARY_FIRST];
}

static inline double sbp_rotary_frequency(const sbp_call *call, int64_t pair, int64_t pairs)
{
    return call->table ? call->table[pair]
                       : pow(call->attr[SBP_ROTARY_THETA], -(double)pair / (double)pairs);
}

/* The set of axes that a reduction's list 0 names; all, if it is empty. */
unsigned sbp_reduced_axes(const double *attr, const sbp_shape *shape);

#endif
