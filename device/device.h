/* A device is a table of primitives. They know nothing of meshes or layouts: where a result depends
 * on a position in the logical tensor, they are told it. All pointers are the device's memory
 * unless named `host`. Every primitive accepts empty operands, and none allocates. */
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

sbp_flat_copy sbp_copy_flatten(const sbp_region_copy *copy);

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
} sbp_gemm;

typedef enum { SBP_RELU, SBP_GELU, SBP_GELU_TANH, SBP_SILU } sbp_activation;

/* A matrix whose rows are reduced. Its columns start at `first_column` of the logical tensor. */
typedef struct {
    int64_t rows, columns, first_column;
} sbp_rows;

/* Rows [first_row, first_row + rows) of a logical table, and `count` lookups in it. */
typedef struct {
    int64_t first_row, rows, width, count;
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

/* The scores (queries, keys) of some queries of one head. */
typedef struct {
    int64_t queries, keys; /* under a causal mask, only the keys up to the last query */
    int64_t all_keys;
    int64_t first_query; /* its position */
    const int32_t *query_segments, *key_segments;
    bool causal;
    /* Either may be NULL. Query q of the tile and key k use entry first_bias - q + k. */
    const float *bias;
    float *bias_gradient; /* added to */
    int64_t first_bias;
    sbp_dropout dropout;
    int64_t first_index; /* of the first score, for dropout */
    float *log_sum;      /* of each query */
    /* In backward: the queries' outputs and their gradients, (queries, depth). */
    const float *output, *output_gradient;
    int64_t depth, stride;
} sbp_score_tile;

typedef struct {
    double lr, beta[2], eps, weight_decay;
    bool decays_gradient;  /* as Adam does, and not the weights */
    double gradient_scale; /* for clipping */
    int64_t step;          /* from 1 */
} sbp_adamw;

typedef struct sbp_device sbp_device;

struct sbp_device {
    bool has_half; /* its products take fp16 and bf16 too */
    sbp_status (*alloc)(void **out, const sbp_device *dev, size_t size_bytes, sbp_error *err);
    void (*release)(void *memory);
    /* Both are NULL if its memory is the host's. */
    void (*capacity)(const sbp_device *dev, int64_t *total_bytes, int64_t *used_bytes);
    bool (*reaches)(const sbp_device *dev, const void *memory);
    void (*upload)(const sbp_device *dev, void *to, const void *host, size_t size_bytes);
    void (*download)(const sbp_device *dev, void *host, const void *from, size_t size_bytes);
    void (*zero)(const sbp_device *dev, void *memory, size_t size_bytes);
    void (*copy)(const sbp_device *dev, void *to, const void *from, const sbp_region_copy *copy);

    void (*gemm)(const sbp_device *dev, const sbp_gemm *gemm);

    /* Calls `run` for each part, perhaps on several threads; `work` is about the elements of all. A
     * device that has it also wants elementwise chains cut into blocks. It may be NULL. */
    void (*spread)(const sbp_device *dev, int64_t parts, int64_t work,
                   void (*run)(const void *context, int64_t part), const void *context);

    /* Elementwise. `out` may be one of the inputs. */
    void (*add)(const sbp_device *dev, float *out, const float *a, const float *b, int64_t n);
    void (*multiply)(const sbp_device *dev, float *out, const float *a, const float *b, int64_t n);
    void (*scale)(const sbp_device *dev, float *out, const float *x, float factor, int64_t n);
    /* out = f(x); or with `dy`, out = f'(x) dy. */
    void (*activate)(const sbp_device *dev, float *out, const float *x, const float *dy,
                     sbp_activation f, int64_t n);
    /* `out` and `x` start at element `first` of the shard. */
    void (*dropout)(const sbp_device *dev, float *out, const float *x, const sbp_shard *shard,
                    const sbp_shard *whole, sbp_dropout dropout, int64_t first, int64_t n);

    /* By rows. Each backward overwrites its gradients, and skips those that are NULL. */
    void (*rms_norm)(const sbp_device *dev, float *out, const float *x, const float *gain,
                     sbp_rows rows, float epsilon);
    void (*rms_norm_backward)(const sbp_device *dev, float *dx, float *dgain, const float *dy,
                              const float *x, const float *gain, sbp_rows rows, float epsilon);
    void (*row_max)(const sbp_device *dev, float *out, const float *x, sbp_rows rows);
    void (*sum_exp)(const sbp_device *dev, float *out, const float *x, const float *shift,
                    sbp_rows rows);
    void (*sum_exp_backward)(const sbp_device *dev, float *dx, const float *dy, const float *x,
                             const float *shift, sbp_rows rows);
    void (*pick)(const sbp_device *dev, float *out, const float *x, const int32_t *labels,
                 sbp_rows rows);
    void (*pick_backward)(const sbp_device *dev, float *dx, const float *dy, const int32_t *labels,
                          sbp_rows rows);
    void (*cross_entropy)(const sbp_device *dev, float *loss, const float *shift, const float *sum,
                          const float *picked, const int32_t *labels, const int32_t *count,
                          int64_t n);
    void (*cross_entropy_backward)(const sbp_device *dev, float *dsum, float *dpicked,
                                   const float *dloss, const float *sum, const int32_t *labels,
                                   const int32_t *count, int64_t n);

    void (*lookup)(const sbp_device *dev, float *out, const float *table, const int32_t *ids,
                   sbp_lookup lookup);
    void (*lookup_backward)(const sbp_device *dev, float *dtable, const float *dy,
                            const int32_t *ids, sbp_lookup lookup);
    void (*position_bias)(const sbp_device *dev, float *bias, const float *table,
                          const sbp_position_bias *range);
    void (*position_bias_backward)(const sbp_device *dev, float *dtable, const float *dbias,
                                   const sbp_position_bias *range);

    /* Turns scores into attention weights: bias, mask, softmax, dropout. Writes `log_sum`. */
    void (*attention_weights)(const sbp_device *dev, float *scores, const sbp_score_tile *tile);
    /* The same from `log_sum`; and turns the weights' gradients into the scores'. */
    void (*attention_weights_backward)(const sbp_device *dev, float *scores, float *gradients,
                                       const sbp_score_tile *tile);

    void (*add_squares)(const sbp_device *dev, float *total, const float *x, int64_t n);
    /* `moments` is n first moments, then n second ones. */
    void (*adamw)(const sbp_device *dev, float *weights, float *moments, const float *gradient,
                  int64_t n, const sbp_adamw *settings);
};

extern const sbp_device sbp_cpu;

/* Keeps the threads of this rank to its share of the cores. */
void sbp_cpu_share_cores(int ranks_on_this_machine);

#endif
