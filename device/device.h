/* A device is a table of primitives. They know nothing of meshes or layouts: where a result depends
 * on a position in the logical tensor, they are told it. All pointers are the device's memory
 * unless named `host`. Every primitive accepts empty operands, and none allocates.
 *
 * A device has a table for each type that it computes in. An operand that is `void *` has the
 * table's type, and the arithmetic on it is fp32 all the same. */
#ifndef SBP_DEVICE_DEVICE_H
#define SBP_DEVICE_DEVICE_H

#include <stddef.h>

#include "libsbp/layout.h"

/* Copies the elements of `region` between two dense shards that both contain it. */
typedef struct {
    const sbp_shard *region, *to, *from;
    int64_t element_bytes;
} sbp_region_copy;

/* The same copy in as few dimensions as it can have. */
typedef struct {
    sbp_shard region, to, from;
} sbp_flat_copy;

sbp_flat_copy sbp_copy_flatten(const sbp_shard *region, const sbp_shard *to, const sbp_shard *from);

/* One operand of a product: row-major, with `stride` elements from row to row. */
typedef struct {
    void *data;
    int64_t stride;
    bool transposed;
} sbp_gemm_operand;

/* c (m, n) = scale * a (m, k) b (k, n), or with `adds`, c += that. */
typedef struct {
    sbp_gemm_operand c, a, b;
    int64_t m, n, k;
    float scale;
    bool adds;
    sbp_dtype dtype; /* of all three; sums are in fp32 */
    bool c_is_fp32;  /* whatever that is */
    /* Or a product for each group of the rows that `a` is stored in, as for experts. Each has the
     * next dense `b`; or if `a` is transposed, its own rows of `b` and the next dense `c`. */
    const int64_t *first_row; /* in host memory, of each and of the end; or NULL */
    int64_t groups;
} sbp_gemm;

static inline sbp_gemm sbp_gemm_of_group(const sbp_gemm *all, int64_t group)
{
    sbp_gemm one = *all;
    int64_t width = sbp_dtype_bytes(all->dtype);
    int64_t first = all->first_row[group];
    bool sums_rows = all->a.transposed;
    *(sums_rows ? &one.k : &one.m) = all->first_row[group + 1] - first;
    one.a.data = (char *)all->a.data + first * all->a.stride * width;
    one.b.data =
        (char *)all->b.data + (sums_rows ? first * all->b.stride : group * all->k * all->n) * width;
    one.c.data = (char *)all->c.data + (sums_rows ? group * all->m : first) * all->c.stride *
                                           (all->c_is_fp32 ? 4 : width);
    one.first_row = NULL;
    one.groups = 0;
    return one;
}

/* Where a backward primitive leaves a gradient. */
typedef struct {
    void *data; /* NULL if it is not wanted */
    bool adds;
    bool is_fp32; /* in place of the table's type */
} sbp_gradient;

typedef enum { SBP_RELU, SBP_GELU, SBP_GELU_TANH, SBP_SILU, SBP_RELU2 } sbp_activation;

/* A matrix whose rows are reduced. Its columns start at `first_column` of the logical tensor. */
typedef struct {
    int64_t rows, columns, first_column;
} sbp_rows;

/* Each row over its root mean square, or if it `centers` less its mean and over its deviation. */
typedef struct {
    const void *x, *gain, *bias; /* the last two may be NULL, and backward has no bias */
    sbp_rows rows;
    float epsilon, offset; /* which is added to the gain */
    bool centers;
} sbp_norm;

/* A tensor (outer, middle, inner) beside a vector (middle). */
typedef struct {
    int64_t outer, middle, inner;
    bool vector_is_fp32; /* in place of the table's type */
    float divisor;       /* of a fold's sums, before they are rounded; 0 for none */
} sbp_folding;

/* Moves rows: each of `rows` targets gets the sum of `terms` sources. A single term without a
 * weight is copied bit for bit. The lists are in staging memory, and no target is listed twice. */
typedef struct {
    void *to;
    const void *from;
    int64_t to_stride, from_stride, width;
    int64_t rows, terms;
    const int32_t *targets; /* (rows); NULL for 0, 1, 2... */
    const int32_t
        *sources;        /* (rows, terms), with -1 for none; NULL likewise, each `repeats` times */
    int64_t repeats;     /* 0 is as 1 */
    const void *weights; /* by source, or if it `weighs_targets` by target; or NULL */
    bool weighs_targets, adds;
} sbp_row_move;

/* Rows of `units` pairs (gate, up) give f(gate) up, times the row's weight. */
typedef struct {
    const void *x, *weights; /* the latter may be NULL */
    int64_t rows, units;
    sbp_activation activation;
    bool is_clamped; /* gpt-oss's function, of the next two, in place of that */
    float limit, alpha;
} sbp_glu;

enum { SBP_MOST_ROTARY_PAIRS = 256 };

/* Turns `pairs` pairs of each head of (samples, positions, heads, depth), from element `first` on,
 * by their position times their frequency. That product is rounded to fp32, as in transformers. */
typedef struct {
    int64_t samples, positions, heads, depth, first, pairs;
    int64_t first_position;
    const int32_t *order; /* in staging memory: the position that each number stands for; or NULL */
    bool is_interleaved, turns_back;
    float gain;
    float frequency[SBP_MOST_ROTARY_PAIRS];
} sbp_rotary;

/* What a router does for one token. device/router.h has the arithmetic. */
typedef enum {
    SBP_ROUTER_CHOOSE,          /* writes `choices` */
    SBP_ROUTER_GATES,           /* out: a gate for each chosen row */
    SBP_ROUTER_GATES_BACKWARD,  /* in: their gradients. out: the logits' */
    SBP_ROUTER_LOAD,            /* out, in fp32: the token's (2, experts) term of the load */
    SBP_ROUTER_LOAD_BACKWARD,   /* in, in fp32: the gradient of each sample's. out: the logits' */
    SBP_ROUTER_BALANCE,         /* for one token, whose `logits` are the whole load, all in fp32 */
    SBP_ROUTER_BALANCE_BACKWARD /* in: the loss's gradient. out: the load's */
} sbp_router_pass;

enum { SBP_MOST_EXPERT_GROUPS = 64 };

typedef struct {
    sbp_router_pass pass;
    const void *logits, *in;
    void *out;
    const float *bias;       /* or NULL */
    const int32_t *segments; /* for the load */
    /* Both are (tokens, top_k), in staging memory: the experts, and their rows; -1 for none. */
    int32_t *choices;
    const int32_t *rows;
    int64_t tokens, positions; /* the latter of a sample */
    int experts, top_k, groups, top_groups;
    bool by_sigmoid, normalizes;
    float scale;
} sbp_router_work;

/* What the loss has of each of `rows` tokens, and the step's count of labels. */
typedef struct {
    const float *shift, *sum;
    const int32_t *labels, *count;
    int64_t rows;
    float z_loss;
} sbp_loss_terms;

/* Rows [first_row, first_row + rows) of a logical table, and `count` lookups in it. */
typedef struct {
    int64_t first_row, rows, width, count;
    bool has_padding; /* an id that gives its row no gradient */
    int64_t padding;
} sbp_lookup;

/* A table (buckets, heads) and a bias (heads, offsets), of which this rank has these ranges. */
typedef struct {
    int64_t heads, first_bucket, buckets, first_offset, offsets;
    int64_t all_buckets, max_distance;
    bool bidirectional;
} sbp_position_bias;

typedef struct {
    uint64_t key;
    double rate;
} sbp_dropout;

typedef enum {
    SBP_LINK_ADD,
    SBP_LINK_MULTIPLY,
    SBP_LINK_SCALE,
    SBP_LINK_ACTIVATE,
    SBP_LINK_ACTIVATE_BACKWARD, /* f'(a) b */
    SBP_LINK_CAP,               /* factor tanh(a / factor) */
    SBP_LINK_CAP_BACKWARD,      /* its slope where it gave a, times b */
    SBP_LINK_SIGMOID,
    SBP_LINK_SIGMOID_BACKWARD, /* likewise */
    SBP_LINK_DROPOUT
} sbp_link_kind;

enum { SBP_MOST_CHAIN_INPUTS = 12, SBP_MOST_LINKS = 12 };

/* One elementwise operation. An operand is the number of an earlier link, or ~i for input i. */
typedef struct {
    sbp_link_kind kind;
    int a, b;
    void *out;
    bool is_stored; /* if not, only later links see the result */
    sbp_activation activation;
    float factor;
    sbp_dropout dropout;
} sbp_link;

/* Links that run in one pass over memory. Each result is rounded to the table's type, so the
 * numbers are the same wherever a chain is cut. Only the last link may overwrite an input. */
typedef struct {
    int64_t elements;
    const sbp_shard *shard, *whole; /* where they lie; NULL if no link drops out */
    int inputs, links;
    const void *input[SBP_MOST_CHAIN_INPUTS];
    sbp_link link[SBP_MOST_LINKS];
} sbp_chain;

/* All of one rank's attention. Operands are (samples, positions, heads, depth). Keys and values
 * have `key_heads`, and values and the output `value_depth`. */
typedef struct {
    const void *q, *k, *v;
    const void *bias;  /* (heads, all_queries + keys - 1); or NULL */
    const void *sinks; /* (heads); or NULL */
    const int32_t *query_segments, *key_segments;
    void *output;
    float *log_sum; /* (samples, heads, queries) */
    /* With the first of these the call is backward, and leaves the others that are not NULL. A key
     * head that none of these queries uses gets zeros. */
    const void *output_gradient;
    void *q_gradient, *k_gradient, *v_gradient;
    sbp_gradient bias_gradient, sinks_gradient;
    float *scratch;
    int64_t samples, queries, keys, heads, key_heads, depth, value_depth;
    int64_t first_sample, first_query, first_head, all_queries, all_heads;
    /* Query head h uses key head (first_head + h) / group - first_key_head. */
    int64_t group, first_key_head;
    bool causal;
    int64_t window; /* these three are 0 for none, and mean what they do in the attention op */
    float cap, alibi;
    float scale;
    sbp_dropout dropout;
} sbp_attention;

typedef struct {
    double lr, beta[2], eps, weight_decay;
    bool decays_gradient;  /* as Adam does, and not the weights */
    bool scales_parameter; /* Adafactor's rate is relative to the weights' root mean square */
    double gradient_scale; /* for clipping, and to undo the loss's scale */
    int64_t step;          /* from 1 */
} sbp_optimizer;

/* A rank's shard of a parameter, as the optimizer has it. */
typedef struct {
    int64_t elements;
    const float *gradient;
    float *weights;
    float *moments; /* Adam's first, then its second; or Adafactor's, one for each column */
    void *narrow;   /* gets the new weights too; or NULL */
    bool decays;
} sbp_trained;

/* Adafactor keeps the running mean of the squared gradient for each row and each column. A vector
 * is one row without a mean of its own. It takes three passes, and what each of the first two
 * writes is this shard's term of a sum over the shards, which the caller takes in place. */
typedef enum {
    SBP_ADAFACTOR_MOMENTS, /* writes the new means, and `sums` */
    SBP_ADAFACTOR_MEASURE, /* writes `update_squares` */
    SBP_ADAFACTOR_UPDATE
} sbp_adafactor_pass;

enum { SBP_WEIGHT_SQUARES, SBP_ROW_MOMENTS, SBP_FACTORED_SUMS };

typedef struct {
    sbp_trained shard;
    int64_t rows, columns, all_rows, all_columns;
    float *row_moments; /* NULL for a vector */
    /* Of the shards that have the same rows, one carries their old means on; so for columns. */
    bool carries_rows, carries_columns;
    /* A stack of matrices takes a call for each, and has these for every one. They are this one's.
     */
    float *sums, *update_squares;
    int64_t matrix, all_matrices;
    bool is_first_replica; /* the others write zeros to those two */
} sbp_factored;

#define SBP_FLOAT_TYPES (SBP_BF16 + 1)

typedef struct sbp_device sbp_device;

struct sbp_device {
    const char *gpu; /* its model; NULL for the CPU */
    sbp_dtype dtype;
    const sbp_device *of_type[SBP_FLOAT_TYPES]; /* NULL for a type that it lacks */
    void *stream;                               /* a GPU's, on which its primitives are queued */

    sbp_status (*alloc)(void **out, const sbp_device *dev, size_t size_bytes, sbp_error *err);
    void (*release)(void *memory);
    /* Host memory for `stage`. */
    sbp_status (*alloc_staging)(void **out, const sbp_device *dev, size_t size_bytes,
                                sbp_error *err);
    void (*release_staging)(void *memory);
    /* Both are NULL if its memory is the host's. */
    void (*capacity)(const sbp_device *dev, int64_t *total_bytes, int64_t *used_bytes);
    bool (*reaches)(const sbp_device *dev, const void *memory);
    /* These two wait for the device. */
    void (*upload)(const sbp_device *dev, void *to, const void *host, size_t size_bytes);
    void (*download)(const sbp_device *dev, void *host, const void *from, size_t size_bytes);
    /* This one may only queue the copy. The host's side is staging memory, and is the device's
     * until sbp_comm_wait(). */
    void (*stage)(const sbp_device *dev, void *to, const void *from, size_t size_bytes,
                  bool to_host);
    void (*set)(const sbp_device *dev, void *out, float value); /* one element */
    void (*zero)(const sbp_device *dev, void *memory, size_t size_bytes);
    void (*copy)(const sbp_device *dev, void *to, const void *from, const sbp_region_copy *copy);

    /* Opens a named range for a profiler, or with NULL closes the newest. It may be NULL. */
    void (*mark)(const sbp_device *dev, const char *name);

    void (*gemm)(const sbp_device *dev, const sbp_gemm *gemm);

    void (*chain)(const sbp_device *dev, const sbp_chain *chain);

    /* out = x + vector, or x times it; or without an `x`, the vector. */
    void (*broadcast)(const sbp_device *dev, void *out, const void *x, const void *vector,
                      bool multiplies, sbp_folding shape);
    /* The sums of x, or of x times `factor`, which is as large. `out` gives its own type. */
    void (*fold)(const sbp_device *dev, sbp_gradient out, const void *x, const void *factor,
                 sbp_folding shape);

    void (*move_rows)(const sbp_device *dev, const sbp_row_move *move);
    /* out[r] = row r of a, times row staged[r] of b. */
    void (*row_products)(const sbp_device *dev, void *out, const void *a, const void *b,
                         const int32_t *staged, sbp_rows rows);
    void (*rotary)(const sbp_device *dev, void *out, const void *x, const sbp_rotary *rotary);
    void (*router)(const sbp_device *dev, const sbp_router_work *work);

    /* By rows. A backward one skips the gradients that are NULL. */
    void (*norm)(const sbp_device *dev, void *out, const sbp_norm *norm);
    void (*norm_backward)(const sbp_device *dev, sbp_gradient dx, sbp_gradient dgain,
                          const void *dy, const sbp_norm *norm);
    void (*glu)(const sbp_device *dev, void *out, const sbp_glu *glu);
    void (*glu_backward)(const sbp_device *dev, void *dx, void *dweights, const void *dy,
                         const sbp_glu *glu);
    void (*row_max)(const sbp_device *dev, float *out, const void *x, sbp_rows rows);
    void (*sum_exp)(const sbp_device *dev, float *out, const void *x, const float *shift,
                    sbp_rows rows);
    void (*pick)(const sbp_device *dev, float *out, const void *x, const int32_t *labels,
                 sbp_rows rows);
    /* Of those two together, rounded once. */
    void (*logits_backward)(const sbp_device *dev, void *dx, const float *dsum,
                            const float *dpicked, const void *x, const float *shift,
                            const int32_t *labels, sbp_rows rows);
    void (*cross_entropy)(const sbp_device *dev, float *loss, const float *picked,
                          const sbp_loss_terms *terms);
    void (*cross_entropy_backward)(const sbp_device *dev, float *dsum, float *dpicked,
                                   const float *dloss, const sbp_loss_terms *terms);

    void (*lookup)(const sbp_device *dev, void *out, const void *table, const int32_t *ids,
                   sbp_lookup lookup);
    void (*lookup_backward)(const sbp_device *dev, sbp_gradient dtable, const void *dy,
                            const int32_t *ids, sbp_lookup lookup);
    void (*position_bias)(const sbp_device *dev, void *bias, const void *table,
                          const sbp_position_bias *range);
    void (*position_bias_backward)(const sbp_device *dev, void *dtable, const void *dbias,
                                   const sbp_position_bias *range);

    void (*attention)(const sbp_device *dev, const sbp_attention *operands);
    int64_t deepest_head; /* that it takes */

    /* total = x; or with `adds`, total += x. */
    void (*accumulate)(const sbp_device *dev, float *total, const void *x, bool adds, int64_t n);
    /* These two take a list in staging memory. The first reads only the gradients. */
    void (*add_squares)(const sbp_device *dev, float *total, const sbp_trained *staged, int count);
    void (*adamw)(const sbp_device *dev, const sbp_trained *staged, int count,
                  const sbp_optimizer *settings);
    void (*adafactor)(const sbp_device *dev, sbp_adafactor_pass pass, const sbp_factored *parameter,
                      const sbp_optimizer *settings);
};

extern const sbp_device sbp_cpu;

/* Calls `run` for each part, perhaps on several threads; `work` is about the elements of all. */
void sbp_cpu_spread(int64_t parts, int64_t work, void (*run)(const void *context, int64_t part),
                    const void *context);

/* Keeps the threads of this rank to its share of the cores. */
void sbp_cpu_share_cores(int ranks_on_this_machine);

/* Takes milliseconds: the best rate of some products on one thread, times this rank's threads. */
double sbp_cpu_flops(sbp_arena *arena);

#endif
