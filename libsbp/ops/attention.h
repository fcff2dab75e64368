/* What the attention ops' definitions share with their kernels. */
#ifndef SBP_LIBSBP_OPS_ATTENTION_H
#define SBP_LIBSBP_OPS_ATTENTION_H

#include <math.h>

#include "libsbp/rule.h"

enum {
    SBP_ATTENTION_Q,
    SBP_ATTENTION_K,
    SBP_ATTENTION_V,
    SBP_ATTENTION_Q_SEGMENTS,
    SBP_ATTENTION_K_SEGMENTS,
    SBP_ATTENTION_BIAS /* or the sinks, one for each head */
};
/* Attributes. */
enum {
    SBP_ATTENTION_CAUSAL,
    SBP_ATTENTION_DROPOUT,
    SBP_ATTENTION_SCALE,
    SBP_ATTENTION_WINDOW,
    SBP_ATTENTION_CHUNK,
    SBP_ATTENTION_CAP,
    SBP_ATTENTION_ALIBI
};
enum { SBP_BIAS_BIDIRECTIONAL, SBP_BIAS_MAX_DISTANCE };

/* The values of `causal`. The last hides the same keys, and splits the queries as
 * Megatron-LM and torchtitan do: into two pieces per device, one from each end of the sequence. */
typedef enum { SBP_NOT_CAUSAL, SBP_CAUSAL, SBP_CAUSAL_BALANCED } sbp_causality;

typedef struct {
    sbp_causality causality;
    int64_t window; /* a query sees only keys that are less far from it; 0 for no limit */
    int64_t chunk;  /* and only those of its own run of so many positions; likewise */
} sbp_attention_mask;

static inline bool sbp_attention_hides(sbp_attention_mask mask, int64_t query, int64_t key)
{
    int64_t distance = key > query ? key - query : query - key;
    return (mask.causality != SBP_NOT_CAUSAL && key > query) ||
           (mask.window && distance >= mask.window) ||
           (mask.chunk && key / mask.chunk != query / mask.chunk);
}

/* The slopes of 2^n heads fall evenly to 2^-8. Further heads get those that lie between. */
static inline double sbp_alibi_slope(int64_t head, int64_t heads)
{
    double even = exp2(floor(log2((double)heads)));
    double step = (double)head < even ? (double)head + 1 : (double)head - even + 0.5;
    return exp2(-8 * step / even);
}

/* A score under a soft cap, and with ALiBi's penalty on distance times `alibi`. 0 is for neither.
 */
double sbp_attention_shaped(double score, double cap, double alibi, int64_t head, int64_t heads,
                            int64_t offset);

/* Scores exist for a tile of queries at a time, in each of a few lanes that share out the heads. So
 * memory is linear in length. */
enum { SBP_ATTENTION_TILE = 128, SBP_ATTENTION_LANES = 8 };
enum { SBP_ATTENTION_ALIGNMENT = 32 }; /* floats, of each part of the scratch memory */

int64_t sbp_attention_kernel_floats(const sbp_shape *local); /* of those parts, a device's own */

/* A fused kernel keeps a number for each query, and for each head a few partial sums of the bias's
 * gradient: about one for every 64 queries, up to 8. */
static inline int64_t sbp_attention_bias_parts(int64_t queries)
{
    return queries > 512 ? 8 : (queries + 63) / 64;
}

/* T5's bucket for a key that lies `offset` positions after its query: one bucket each for near
 * offsets, then logarithmically wider ones up to `max_distance`. */
int64_t sbp_relative_bucket(int64_t offset, bool bidirectional, int64_t buckets,
                            int64_t max_distance);

/* Binds an op whose input 0 has the query heads, in `dim`, and whose input 1 has the key-value
 * heads, in `key_dim`. If those are fewer it takes the text `grouped`, in which they are a whole
 * factor of their own. */
sbp_status sbp_attention_bind_heads(sbp_rule *rule, const sbp_rule_text *text,
                                    const sbp_rule_text *grouped, int dim, int key_dim,
                                    const sbp_shape *to, sbp_error *err);

/* How many keys a fused kernel goes through for a query, on average, on the slowest shard. */
double sbp_attention_keys_seen(int64_t queries, int64_t keys, sbp_attention_mask mask);

/* For a rule whose first inputs are the queries and the keys. The input `bias` may be absent. */
sbp_status sbp_attention_check_bias(const sbp_rule *rule, int bias, sbp_error *err);

#endif
