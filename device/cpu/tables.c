/* Primitives that look rows up, or move them. */
#include "device/cpu/cpu.h"
#include "device/cpu/math.h"
#include "libsbp/ops/attention.h"

void sbp_cpu_lookup(SBP_CPU, void *out_data, const void *table_data, const int32_t *ids,
                    sbp_lookup lookup)
{
    float *out = out_data;
    const float *table = table_data;
    for (int64_t i = 0; i < lookup.count; i++, out += lookup.width) {
        int64_t row = ids[i] - lookup.first_row;
        if (row >= 0 && row < lookup.rows)
            memcpy(out, table + row * lookup.width, (size_t)lookup.width * sizeof *out);
        else
            memset(out, 0, (size_t)lookup.width * sizeof *out);
    }
}

void sbp_cpu_lookup_backward(SBP_CPU, sbp_gradient dtable_out, const void *dy_data,
                             const int32_t *ids, sbp_lookup lookup)
{
    float *dtable = sbp_cpu_begin_sum(dev, dtable_out, lookup.rows * lookup.width);
    const float *dy = dy_data;
    for (int64_t i = 0; i < lookup.count; i++, dy += lookup.width) {
        int64_t row = ids[i] - lookup.first_row;
        if (row >= 0 && row < lookup.rows && !(lookup.has_padding && ids[i] == lookup.padding))
            sbp_cpu_accumulate(dev, dtable + row * lookup.width, dy, true, lookup.width);
    }
}

/* The table's local row for column `column` of the bias; -1 if another rank has it. */
static int64_t bucket_row(const sbp_position_bias *range, int64_t column)
{
    int64_t row = sbp_relative_bucket(range->first_offset + column, range->bidirectional,
                                      range->all_buckets, range->max_distance) -
                  range->first_bucket;
    return row >= 0 && row < range->buckets ? row : -1;
}

void sbp_cpu_position_bias(SBP_CPU, void *bias_data, const void *table_data,
                           const sbp_position_bias *range)
{
    float *bias = bias_data;
    const float *table = table_data;
    for (int64_t j = 0; j < range->offsets; j++) {
        int64_t row = bucket_row(range, j);
        for (int64_t h = 0; h < range->heads; h++)
            bias[h * range->offsets + j] = row < 0 ? 0 : table[row * range->heads + h];
    }
}

void sbp_cpu_position_bias_backward(SBP_CPU, void *dtable_data, const void *dbias_data,
                                    const sbp_position_bias *range)
{
    float *dtable = dtable_data;
    const float *dbias = dbias_data;
    dev->zero(dev, dtable, (size_t)(range->buckets * range->heads) * sizeof *dtable);
    for (int64_t j = 0; j < range->offsets; j++) {
        int64_t row = bucket_row(range, j);
        for (int64_t h = 0; h < range->heads && row >= 0; h++)
            dtable[row * range->heads + h] += dbias[h * range->offsets + j];
    }
}

SBP_VECTORISED static void move_row(const sbp_row_move *m, int64_t row)
{
    int64_t target = m->targets ? m->targets[row] : row;
    float *out = (float *)m->to + target * m->to_stride;
    bool is_begun = m->adds;
    for (int64_t i = row * m->terms; i < (row + 1) * m->terms; i++) {
        int64_t source = m->sources ? m->sources[i] : i / sbp_max(1, m->repeats);
        if (source < 0)
            continue;
        const float *x = (const float *)m->from + source * m->from_stride;
        float weight =
            m->weights ? ((const float *)m->weights)[m->weighs_targets ? target : source] : 1;
        if (is_begun)
            for (int64_t j = 0; j < m->width; j++)
                out[j] += weight * x[j];
        else if (m->weights)
            for (int64_t j = 0; j < m->width; j++)
                out[j] = weight * x[j];
        else
            memcpy(out, x, (size_t)m->width * sizeof *out);
        is_begun = true;
    }
    if (!is_begun)
        memset(out, 0, (size_t)m->width * sizeof *out);
}

void sbp_cpu_move_rows(SBP_CPU, const sbp_row_move *move)
{
    if (move->width)
        SBP_EACH(r, move->rows, move->rows * move->terms * move->width, move_row(move, r));
}

SBP_VECTORISED static float row_product(const float *a, const float *b, int64_t n)
{
    return (float)sbp_dot(a, b, n);
}

void sbp_cpu_row_products(SBP_CPU, void *out_data, const void *a_data, const void *b_data,
                          const int32_t *staged, sbp_rows rows)
{
    float *out = out_data;
    const float *a = a_data;
    const float *b = b_data;
    int64_t n = rows.columns;
    SBP_EACH(r, rows.rows, rows.rows * n, out[r] = row_product(a + r * n, b + staged[r] * n, n));
}
