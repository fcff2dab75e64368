/* How a sparse tensor is stored: only the rows that routing chose, expert by expert, and each
 * expert's in the order of their tokens. So the choices and a shard settle every row's place. */
#ifndef SBP_COMM_PACKING_H
#define SBP_COMM_PACKING_H

#include "libsbp/layout.h"

/* The experts that some tokens chose, with -1 for none. */
typedef struct {
    sbp_shard tokens;
    int64_t top_k;
    int32_t *expert; /* (tokens, top_k) */
} sbp_choices;

/* The rows of some of those tokens, for a range of experts. Kernels read the last three lists, so
 * they are in staging memory. */
typedef struct sbp_packing {
    sbp_shard box; /* the tokens' dimensions, and then the experts' */
    int token_dims;
    int64_t tokens, experts, top_k, rows;
    int64_t *first_row; /* of each expert, and one past the last */
    int32_t *token;     /* of each row, by its number in the box */
    int32_t *row;       /* (tokens, top_k): of each choice; -1 if it is another's expert */
    int32_t *choice;    /* likewise: its expert, by its number in the box */
} sbp_packing;

/* The box of a sparse tensor's shard, whose experts are in dimension `dim`. */
sbp_shard sbp_packing_box(const sbp_shard *shard, int dim);
sbp_shard sbp_box_tokens(const sbp_shard *box);

/* Without its lists. */
sbp_packing sbp_packing_of(const sbp_shard *box, int64_t top_k);

/* Sets `rows` and `first_row`, and then the lists. */
void sbp_packing_count(sbp_packing *packing, const sbp_choices *choices);
void sbp_packing_fill(sbp_packing *packing, const sbp_choices *choices);

/* Lists the rows that lie in a part of its box, in their order. Returns their number. */
int64_t sbp_packing_select(int32_t *rows, const sbp_packing *packing, const sbp_shard *part);

#endif
