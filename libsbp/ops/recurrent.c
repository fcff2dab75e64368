/* Gated linear attention, as in Qwen3.5. Both ops run along the sequence, so it stays whole, and
 * nothing passes from one segment to the next. */
#include "libsbp/ops/families.h"

/* x (samples, positions, channels), a filter for each channel (channels, 1, taps), segments */
static void causal_conv(const sbp_call *call)
{
    int64_t positions = sbp_extent(call, 0, 1);
    int64_t channels = sbp_extent(call, 0, 2);
    int64_t taps = sbp_extent(call, 1, 2);
    const double *segment = sbp_values(call, 2);
    for (int64_t i = 0; i < sbp_elements(call, 0); i++) {
        const double *last_tap = sbp_values(call, 1) + i % channels * taps + taps - 1;
        int64_t token = i / channels;
        double sum = 0;
        for (int64_t back = 0; back < taps && back <= token % positions; back++)
            if (segment[token - back] == segment[token])
                sum += last_tap[-back] * sbp_values(call, 0)[i - back * channels];
        sbp_values(call, 3)[i] = sum;
    }
}

enum { QUERY, KEY, VALUE, DECAY, STRENGTH, SEGMENTS, OUT }; /* the operands of gated_delta */

/* The dot product of two of a head's queries or keys, each made of unit length. */
static double cosine(const double *a, const double *b, int64_t depth)
{
    const double epsilon = 1e-6;
    double ab = 0;
    double aa = epsilon;
    double bb = epsilon;
    for (int64_t d = 0; d < depth; d++) {
        ab += a[d] * b[d];
        aa += a[d] * a[d];
        bb += b[d] * b[d];
    }
    return ab / sqrt(aa * bb);
}

/* What the state gives for the query or key of token `now`, from the tokens up to `last`. The state
 * is the sum of each token's key times its update, decayed since; `update` has one column of those,
 * with a row for each token. */
static double recalled(const sbp_call *call, int operand, int64_t now, int64_t last, int64_t head,
                       const double *update)
{
    int64_t groups = sbp_extent(call, KEY, 2);
    int64_t depth = sbp_extent(call, KEY, 3);
    int64_t heads = sbp_extent(call, VALUE, 2);
    int64_t group = head / (heads / groups);
    const double *segment = sbp_values(call, SEGMENTS);
    const double *asking = sbp_values(call, operand) + (now * groups + group) * depth;
    double log_decay = 0;
    double sum = 0;
    for (int64_t t = now; t >= now - now % sbp_extent(call, KEY, 1) && segment[t] == segment[now];
         t--) {
        if (t <= last)
            sum += exp(log_decay) * update[t * heads * sbp_extent(call, VALUE, 3)] *
                   cosine(asking, sbp_values(call, KEY) + (t * groups + group) * depth, depth);
        log_decay += sbp_values(call, DECAY)[t * heads + head];
    }
    return sum;
}

/* The gated delta rule. At each token the state decays, and then moves what it recalls for the key
 * towards the value. The output holds those updates first, and is then written from its end. */
static void gated_delta(const sbp_call *call)
{
    int64_t heads = sbp_extent(call, VALUE, 2);
    int64_t depth = sbp_extent(call, VALUE, 3);
    int64_t row = heads * depth;
    double *out = sbp_values(call, OUT);
    for (int64_t i = 0; i < sbp_elements(call, OUT); i++) {
        double known = recalled(call, KEY, i / row, i / row - 1, i % row / depth, out + i % row);
        out[i] = (sbp_values(call, VALUE)[i] - known) /
                 (1 + exp(-sbp_values(call, STRENGTH)[i / depth]));
    }
    for (int64_t i = sbp_elements(call, OUT) - 1; i >= 0; i--)
        out[i] = recalled(call, QUERY, i / row, i / row, i % row / depth, out + i % row) /
                 sqrt((double)sbp_extent(call, KEY, 3));
}

/* Kernels go by chunks: three products with the state, and some within the chunk. */
enum { CHUNK = 64 };

static double delta_flops(const sbp_shape *local, const double *attr)
{
    (void)attr;
    double key = (double)local[KEY].extent[3];
    double value = (double)local[VALUE].extent[3];
    return (double)sbp_shape_elements(&local[DECAY]) *
           (6 * key * value + 2 * CHUNK * (3 * key + 2 * value));
}

/* The state at the start of each chunk, in half precision. */
static int64_t delta_scratch(const sbp_shape *local, const double *attr)
{
    (void)attr;
    return sbp_shape_elements(&local[VALUE]) / CHUNK * local[KEY].extent[3] / 2;
}

const sbp_op_def sbp_recurrent_ops[] = {
    {SBP_OP(causal_conv, 3), .rule = {.text = "bsc,cuk,bs->bsc", .whole = "suk"}, .index_inputs = 4,
     .linear = 3, .saved_inputs = 7, .flops_each_point = 2, .backward_flops = 2},
    {SBP_OP(gated_delta, 6),
     .rule = {.text = "bsgd,bsgd,bs(gr)e,bs(gr),bs(gr),bs->bs(gr)e", .whole = "sdre"},
     .index_inputs = 1 << SEGMENTS, .saved_inputs = 63, .flops = delta_flops, .backward_flops = 2.5,
     .scratch_floats = delta_scratch},
    {0},
};
