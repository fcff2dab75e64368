/* The software that runs a plan, as far as its costs go: a framework's row, under the user's keys.
 */
#ifndef SBP_PLANNER_SOFTWARE_H
#define SBP_PLANNER_SOFTWARE_H

#include "libsbp/implementation.h"
#include "libsbp/layout.h"
#include "planner/cost/cluster.h"

/* The kinds of traffic that may run under kernels. */
typedef enum {
    SBP_OVERLAP_TP,
    SBP_OVERLAP_GRAD,
    SBP_OVERLAP_PARAM,
    SBP_OVERLAP_PP,
    SBP_OVERLAP_EP,
    SBP_OVERLAPS
} sbp_overlap;

extern const char *const sbp_overlap_names[]; /* ended by NULL */

/* What sbp fit can learn from runs. Those up to SBP_STEP_TIME decide the time. */
typedef enum {
    SBP_KERNEL_FACTOR,     /* multiplies the time of every kernel, */
    SBP_LINK_FACTOR,       /* of the transfers inside a node, */
    SBP_NETWORK_FACTOR,    /* and of those between nodes */
    SBP_HOST_TIME,         /* seconds that the host takes to launch a kernel */
    SBP_HANDOVER_TIME,     /* that a stage loses each time that it sends to another */
    SBP_STEP_TIME,         /* that a step takes besides: data, logs, waiting for the slowest */
    SBP_ACTIVATION_FACTOR, /* multiplies all memory but weights, gradients and optimizer state */
    SBP_SLACK,             /* what the allocator holds beyond the tensors, as a share of them */
    SBP_CONSTANTS
} sbp_constant;

typedef enum {
    SBP_SELECTIVE_BY_OP,   /* the ops that their implementations name, when backward needs them */
    SBP_SELECTIVE_BY_LAYER /* the whole layer, but for attention and every other product */
} sbp_selective;

/* How a framework runs a step on PyTorch. It shards, gathers and reduces parameters in flat units,
 * a layer at a time, and its allocator has no plan. */
typedef struct {
    /* The weights are stored only as their fp32 master, and are cast as they are gathered, into a
     * buffer out of which they are copied. Gradients exist from backward to the update. */
    bool is_fsdp2;
    bool keeps_embedding;    /* gathered, from forward to backward */
    bool has_loss_inside;    /* the model, so the last buffer that was gathered into outlasts it */
    bool gathers_tied_twice; /* once for each module that has the weight */
    bool turns_few_experts;  /* fewer than their shards: it shards their second dimension */
    bool stores_frozen_fp32; /* and not in the type in which it computes */
    bool adds_in_products;   /* backward adds a weight's gradient straight to its buffer */
    bool gathers_inputs_again;  /* it saves a product's input as it was before its all-gather */
    bool overlaps_backward;     /* tensor-parallel traffic always runs under backward's products */
    bool replays_to_the_end;    /* of a layer, and not only up to the last op that saves anything */
    bool hides_updated_weights; /* their gather runs under the next forward pass */
    bool all_reduces;           /* gradients below ZeRO 3, and keeps its shard of the sum */
    bool norms_in_fp64;         /* on a copy of the gradients */
    sbp_selective selective;
    int fp8_weight_copies;      /* that it keeps from one micro-batch to the next */
    int64_t bucket_elements[4]; /* by ZeRO stage, of all the buffers through which traffic passes */
} sbp_runtime;

typedef struct {
    const sbp_runtime *runtime; /* NULL for sbp's own */
    bool is_eager; /* PyTorch runs sbp's own schedule: it has no arena, and fuses nothing */
    const sbp_implementation *implementations; /* ended by a row without an op; or NULL */
    double constant[SBP_CONSTANTS];
    unsigned overlap; /* a bit for each sbp_overlap */
    bool compiles;
    bool has_half_gradients; /* their buffers and their traffic are not fp32 */
    int loss_chunks;         /* the head and the loss take a sequence in so many parts; 0 is 1 */
    double error;            /* of the step, in the median over `runs` */
    int runs;                /* that it was fitted to; 0 if the error is the framework's */
} sbp_software;

#define SBP_PLAIN_FACTORS                                                                          \
    .constant[SBP_KERNEL_FACTOR] = 1, .constant[SBP_LINK_FACTOR] = 1,                              \
    .constant[SBP_NETWORK_FACTOR] = 1, .constant[SBP_ACTIVATION_FACTOR] = 1

static inline bool sbp_runs_on_pytorch(const sbp_software *software)
{
    return software->runtime || software->is_eager;
}

/* A framework hides experts' traffic by weaving one micro-batch's forward pass into another's
 * backward pass. That rules out a pipeline that is not interleaved, and sbp does not price it with
 * a replayed layer. */
static inline bool sbp_weaves_experts(const sbp_software *software)
{
    return software->runtime && sbp_has(software->overlap, SBP_OVERLAP_EP);
}

/* Scales the cluster's rates by the software's factors, and gives it the allocator's slack. */
void sbp_software_apply(sbp_cluster *cluster, const sbp_software *software);

/* A block's time, if its kernels take `ns` and their launches `host_ns`. The host runs ahead under
 * long kernels and falls behind among short ones, so that is more than either and less than both.
 */
int64_t sbp_with_host_ns(int64_t ns, int64_t host_ns);

/* How long a stage is held up by sending to another, if the transfer takes `ns`. */
int64_t sbp_handover_ns(const sbp_software *software, const sbp_device_rates *device,
                        int interleave, int64_t ns);

#endif
