/* Elementwise chains. A thread takes a block of elements through all the links, so that what one
 * link writes is still in the cache when the next reads it. */
#include "device/cpu/cpu.h"
#include "device/cpu/math.h"
#include "device/formulas.h"

enum { BLOCK = 1 << 11 };

/* A link's work on one block. */
typedef struct {
    float *out;
    const float *a, *b;
    int64_t first; /* in the shard */
    int count;
} link_block;

SBP_INLINE void add(link_block x)
{
#pragma omp simd
    for (int i = 0; i < x.count; i++)
        x.out[i] = x.a[i] + x.b[i];
}

SBP_INLINE void multiply(link_block x)
{
#pragma omp simd
    for (int i = 0; i < x.count; i++)
        x.out[i] = x.a[i] * x.b[i];
}

SBP_INLINE void scale(float factor, link_block x)
{
#pragma omp simd
    for (int i = 0; i < x.count; i++)
        x.out[i] = factor * x.a[i];
}

SBP_INLINE void activate_as(sbp_activation f, link_block x, bool is_backward)
{
    for (int i = 0; i < x.count && !is_backward; i++) {
        float slope = 0;
        x.out[i] = x.a[i] * sbp_gate(f, x.a[i], &slope);
    }
    for (int i = 0; i < x.count && is_backward; i++) {
        float slope = 0;
        float open = sbp_gate(f, x.a[i], &slope);
        x.out[i] = x.b[i] * (open + x.a[i] * slope);
    }
}

/* Each call has a constant function, and so a loop of its own. */
SBP_INLINE void activate(sbp_activation f, link_block x, bool is_backward)
{
    if (f == SBP_RELU)
        activate_as(SBP_RELU, x, is_backward);
    else if (f == SBP_GELU)
        activate_as(SBP_GELU, x, is_backward);
    else if (f == SBP_GELU_TANH)
        activate_as(SBP_GELU_TANH, x, is_backward);
    else if (f == SBP_RELU2)
        activate_as(SBP_RELU2, x, is_backward);
    else
        activate_as(SBP_SILU, x, is_backward);
}

SBP_INLINE void squash(sbp_link_kind kind, float cap, link_block x)
{
    float per_cap = cap != 0 ? 1 / cap : 0;
#pragma omp simd
    for (int i = 0; i < x.count; i++)
        x.out[i] = sbp_squash(kind, x.a[i], x.b[i], cap, per_cap);
}

/* It goes by runs that end with a row of the shard. */
SBP_INLINE void drop(sbp_dropout dropout, link_block x, const sbp_flat_copy *place)
{
    int64_t row = sbp_shard_row_length(&place->region);
    for (int64_t done = 0, length = 0; done < x.count; done += length) {
        int64_t at = x.first + done;
        length = sbp_min(x.count - done, row - at % row);
        sbp_drop(x.out + done, x.a + done, length,
                 sbp_shard_row_offset(&place->region, &place->to, at / row) + at % row, dropout, 1);
    }
}

SBP_VECTORISED static void run_link(const sbp_link *link, link_block x, const sbp_flat_copy *place)
{
    switch (link->kind) {
    case SBP_LINK_ADD:
        add(x);
        break;
    case SBP_LINK_MULTIPLY:
        multiply(x);
        break;
    case SBP_LINK_SCALE:
        scale(link->factor, x);
        break;
    case SBP_LINK_CAP:
        squash(SBP_LINK_CAP, link->factor, x);
        break;
    case SBP_LINK_CAP_BACKWARD:
        squash(SBP_LINK_CAP_BACKWARD, link->factor, x);
        break;
    case SBP_LINK_SIGMOID:
        squash(SBP_LINK_SIGMOID, link->factor, x);
        break;
    case SBP_LINK_SIGMOID_BACKWARD:
        squash(SBP_LINK_SIGMOID_BACKWARD, link->factor, x);
        break;
    case SBP_LINK_DROPOUT:
        drop(link->dropout, x, place);
        break;
    default:
        activate(link->activation, x, link->kind == SBP_LINK_ACTIVATE_BACKWARD);
    }
}

static void run_block(const sbp_chain *chain, const sbp_flat_copy *place, int64_t first)
{
    _Alignas(64) float passing[SBP_MOST_LINKS][BLOCK];
    const float *values[SBP_MOST_CHAIN_INPUTS + SBP_MOST_LINKS] = {0};
    const float **value = values + SBP_MOST_CHAIN_INPUTS; /* by a link's operand */
    for (int i = 0; i < chain->inputs; i++)
        value[~i] = (const float *)chain->input[i] + first;
    for (int l = 0; l < chain->links; l++) {
        const sbp_link *link = &chain->link[l];
        const link_block x = {.out = link->is_stored ? (float *)link->out + first : passing[l],
                              .a = value[link->a],
                              .b = value[link->b],
                              .first = first,
                              .count = (int)sbp_min(BLOCK, chain->elements - first)};
        run_link(link, x, place);
        value[l] = x.out;
    }
}

void sbp_cpu_chain(SBP_CPU, const sbp_chain *chain)
{
    sbp_flat_copy place = {0};
    if (chain->shard)
        place = sbp_copy_flatten(chain->shard, chain->whole, chain->shard);
    SBP_EACH(b, (chain->elements + BLOCK - 1) / BLOCK, chain->elements * chain->links,
             run_block(chain, &place, b * BLOCK));
}
