/* Byte-pair encoding itself. Of all neighbours that have a merge, those with the earliest are
 * joined, the leftmost first, until none has one. The ids are a linked list and the candidates a
 * heap, so n ids take O(n log n). */
#ifndef SBP_RUNTIME_TOKENIZER_BPE_MERGE_H
#define SBP_RUNTIME_TOKENIZER_BPE_MERGE_H

#include <stdint.h>

#include "libsbp/base/map.h"

typedef struct {
    int32_t left, right;
} sbp_merge_pair;

/* Set the map's arena, and leave the rest zero. */
typedef struct {
    sbp_map by_pair;
    int32_t count;
    SBP_LIST(struct sbp_merge_link) links; /* these two are used again for each word */
    SBP_LIST(struct sbp_merge_candidate) heap;
} sbp_merges;

/* It ranks after all others. */
void sbp_merges_add(sbp_merges *merges, sbp_merge_pair pair, int32_t id);

/* Merges in place, and returns how many ids are left. */
int sbp_merges_apply(sbp_merges *merges, int32_t *ids, int count);

#endif
