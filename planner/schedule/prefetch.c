/* Begins the gathering of a block's weights as the block before it begins, so that it runs under
 * that block's kernels. The steps of a longer route are spread over them. Two blocks' weights are
 * then held at a time. */
#include <stdlib.h>

#include "planner/schedule/schedule.h"

typedef struct {
    int before; /* the instruction that it goes in front of */
    bool stays;
    int index;
} moved;

static int in_order(const void *left, const void *right)
{
    const moved *a = left;
    const moved *b = right;
    return a->before != b->before ? a->before - b->before
           : a->stays != b->stays ? a->stays - b->stays
                                  : a->index - b->index;
}

static void prefetch_pass(sbp_instruction *list, int count, sbp_arena *arena)
{
    moved *order = SBP_NEW(arena, moved, count);
    bool moves = false;
    for (int i = 0, start = 0, previous = 0; i < count; i++) {
        if (list[i].block != list[start].block) {
            previous = start;
            start = i;
        }
        order[i] = (moved){.before = i, .stays = true, .index = i};
        int done = list[i].step + (list[i].action == SBP_DO_RESHARD_END);
        if (list[i].stream == SBP_STREAM_GATHER && done < list[i].route->steps.count) {
            order[i].before = previous + (start - previous) * done / list[i].route->steps.count;
            while (order[i].before > 0 && list[order[i].before].is_tiled &&
                   list[order[i].before - 1].is_tiled)
                order[i].before--;
            order[i].stays = false;
            moves = true;
        }
    }
    if (!moves)
        return;
    qsort(order, (size_t)count, sizeof *order, in_order);
    const sbp_instruction *old = SBP_COPY(arena, list, count);
    for (int i = 0; i < count; i++)
        list[i] = old[order[i].index];
}

void sbp_schedule_prefetch(sbp_schedule *schedule, sbp_arena *arena)
{
    for (int c = 0; c < sbp_pipeline_chunks(&schedule->pipeline); c++)
        for (sbp_phase phase = SBP_PHASE_FORWARD; phase <= SBP_PHASE_BACKWARD; phase++) {
            const int *start = &schedule->chunk[c].phase_start[phase];
            sbp_arena *scratch = sbp_arena_child(arena);
            prefetch_pass(schedule->instructions.at + start[0], start[1] - start[0], scratch);
            sbp_arena_free(scratch);
        }
}
