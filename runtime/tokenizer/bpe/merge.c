#include "runtime/tokenizer/bpe/merge.h"

enum { NOWHERE = -1, MERGED_AWAY = -1 };

typedef struct {
    int32_t rank, id;
} merge_result;

typedef struct sbp_merge_link {
    int previous, next;
} merge_link;

typedef struct sbp_merge_candidate {
    merge_result result;
    int place;           /* of its left id */
    sbp_merge_pair pair; /* it is out of date if that is no longer there */
} merge_candidate;

void sbp_merges_add(sbp_merges *merges, sbp_merge_pair pair, int32_t id)
{
    const merge_result result = {.rank = merges->count++, .id = id};
    *sbp_map_slot(&merges->by_pair, &pair, sizeof pair) =
        SBP_COPY(merges->by_pair.arena, &result, 1);
}

static bool comes_before(const merge_candidate *a, const merge_candidate *b)
{
    return a->result.rank != b->result.rank ? a->result.rank < b->result.rank : a->place < b->place;
}

/* Adds the merge of an id with the next, if they have one. */
static void offer(sbp_merges *m, const int32_t *ids, int place)
{
    if (place == NOWHERE || m->links.at[place].next == NOWHERE)
        return;
    const sbp_merge_pair pair = {.left = ids[place], .right = ids[m->links.at[place].next]};
    const merge_result *result = sbp_map_find(&m->by_pair, &pair, sizeof pair);
    if (!result)
        return;
    const merge_candidate candidate = {.result = *result, .place = place, .pair = pair};
    int at = m->heap.count;
    *SBP_PUSH(m->by_pair.arena, m->heap) = candidate;
    for (; at > 0 && comes_before(&candidate, &m->heap.at[(at - 1) / 2]); at = (at - 1) / 2)
        m->heap.at[at] = m->heap.at[(at - 1) / 2];
    m->heap.at[at] = candidate;
}

static merge_candidate take_first(sbp_merges *m)
{
    merge_candidate *heap = m->heap.at;
    const merge_candidate first = heap[0];
    const merge_candidate last = heap[--m->heap.count];
    int at = 0;
    for (int child = 1; child < m->heap.count; child = 2 * at + 1) {
        if (child + 1 < m->heap.count && comes_before(&heap[child + 1], &heap[child]))
            child++;
        if (!comes_before(&heap[child], &last))
            break;
        heap[at] = heap[child];
        at = child;
    }
    heap[at] = last;
    return first;
}

int sbp_merges_apply(sbp_merges *merges, int32_t *ids, int count)
{
    merges->links.count = merges->heap.count = 0;
    for (int i = 0; i < count; i++)
        *SBP_PUSH(merges->by_pair.arena, merges->links) =
            (merge_link){.previous = i - 1, .next = i + 1 < count ? i + 1 : NOWHERE};
    for (int i = 0; i < count; i++)
        offer(merges, ids, i);
    merge_link *links = merges->links.at;
    while (merges->heap.count) {
        const merge_candidate c = take_first(merges);
        int right = links[c.place].next;
        if (ids[c.place] != c.pair.left || right == NOWHERE || ids[right] != c.pair.right)
            continue;
        ids[c.place] = c.result.id;
        ids[right] = MERGED_AWAY;
        links[c.place].next = links[right].next;
        if (links[right].next != NOWHERE)
            links[links[right].next].previous = c.place;
        offer(merges, ids, links[c.place].previous);
        offer(merges, ids, c.place);
    }
    int kept = 0;
    for (int i = 0; i < count; i++)
        if (ids[i] != MERGED_AWAY)
            ids[kept++] = ids[i];
    return kept;
}
