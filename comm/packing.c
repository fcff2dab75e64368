#include "comm/packing.h"

#include <string.h>

static sbp_shard first_dims(const sbp_shard *shard, int dims)
{
    sbp_shard part = {.shape.dims = dims};
    for (int d = 0; d < dims; d++) {
        part.start[d] = shard->start[d];
        part.shape.extent[d] = shard->shape.extent[d];
    }
    return part;
}

sbp_shard sbp_packing_box(const sbp_shard *shard, int dim)
{
    return first_dims(shard, dim + 1);
}

sbp_shard sbp_box_tokens(const sbp_shard *box)
{
    return first_dims(box, box->shape.dims - 1);
}

sbp_packing sbp_packing_of(const sbp_shard *box, int64_t top_k)
{
    const sbp_shard tokens = sbp_box_tokens(box);
    return (sbp_packing){.box = *box,
                         .token_dims = tokens.shape.dims,
                         .tokens = sbp_shape_elements(&tokens.shape),
                         .experts = box->shape.extent[tokens.shape.dims],
                         .top_k = top_k};
}

/* Calls `visit` for each choice of the box's tokens, with its expert's number in the box or -1. */
static inline void each_choice(sbp_packing *p, const sbp_choices *choices,
                               void (*visit)(sbp_packing *, int64_t choice, int32_t expert))
{
    const sbp_shard tokens = sbp_box_tokens(&p->box);
    int64_t run = sbp_shard_row_length(&tokens) * p->top_k;
    for (int64_t r = 0, rows = sbp_shard_rows(&tokens); r < rows; r++) {
        const int32_t *expert =
            choices->expert + sbp_shard_row_offset(&tokens, &choices->tokens, r) * p->top_k;
        for (int64_t i = 0; i < run; i++) {
            int64_t own = expert[i] - p->box.start[p->token_dims];
            visit(p, r * run + i, own >= 0 && own < p->experts ? (int32_t)own : -1);
        }
    }
}

static void count_choice(sbp_packing *p, int64_t choice, int32_t expert)
{
    (void)choice;
    p->first_row[expert + 1] += expert >= 0;
}

void sbp_packing_count(sbp_packing *p, const sbp_choices *choices)
{
    memset(p->first_row, 0, (size_t)(p->experts + 1) * sizeof *p->first_row);
    each_choice(p, choices, count_choice);
    for (int64_t e = 0; e < p->experts; e++)
        p->first_row[e + 1] += p->first_row[e];
    p->rows = p->first_row[p->experts];
}

/* It moves the expert's first row on, and so leaves each where the next one's was. */
static void place_choice(sbp_packing *p, int64_t choice, int32_t expert)
{
    p->choice[choice] = expert;
    p->row[choice] = expert < 0 ? -1 : (int32_t)p->first_row[expert]++;
    if (expert >= 0)
        p->token[p->row[choice]] = (int32_t)(choice / p->top_k);
}

void sbp_packing_fill(sbp_packing *p, const sbp_choices *choices)
{
    each_choice(p, choices, place_choice);
    memmove(p->first_row + 1, p->first_row, (size_t)p->experts * sizeof *p->first_row);
    p->first_row[0] = 0;
}

static bool has_token(const sbp_shard *part, const sbp_packing *p, int64_t token)
{
    for (int d = p->token_dims - 1; d >= 0; d--) {
        int64_t at = p->box.start[d] + token % p->box.shape.extent[d] - part->start[d];
        if (at < 0 || at >= part->shape.extent[d])
            return false;
        token /= p->box.shape.extent[d];
    }
    return true;
}

/* An expert's rows are in the order of their tokens. */
static int64_t first_row_from(const sbp_packing *p, int64_t expert, int64_t token)
{
    int64_t low = p->first_row[expert];
    for (int64_t high = p->first_row[expert + 1]; low < high;) {
        int64_t middle = (low + high) / 2;
        if (p->token[middle] < token)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

int64_t sbp_packing_select(int32_t *rows, const sbp_packing *p, const sbp_shard *part)
{
    if (!sbp_shape_elements(&part->shape))
        return 0;
    const sbp_shard all = sbp_box_tokens(&p->box);
    const sbp_shard own = sbp_box_tokens(part);
    int64_t first = sbp_shard_row_offset(&own, &all, 0);
    int64_t stop =
        sbp_shard_row_offset(&own, &all, sbp_shard_rows(&own) - 1) + sbp_shard_row_length(&own);
    bool is_one_run = stop - first == sbp_shape_elements(&own.shape);
    int64_t first_expert = part->start[p->token_dims] - p->box.start[p->token_dims];
    int64_t count = 0;
    for (int64_t e = first_expert; e < first_expert + part->shape.extent[p->token_dims]; e++)
        for (int64_t r = first_row_from(p, e, first); r < p->first_row[e + 1] && p->token[r] < stop;
             r++)
            if (is_one_run || has_token(part, p, p->token[r]))
                rows[count++] = (int32_t)r;
    return count;
}
