/* Lays a stage's buffers out in one arena. Those that last the whole run come first. In a pipeline,
 * the pools follow for what outlives a turn. Each other buffer lives from
 * the first instruction that names it to the last, and takes the smallest hole that it fits. A
 * chain runs as one, so its buffers are freed at its end.
 *
 * A framework has no arena. Its peak is the most bytes in tensors at one time, and what its
 * allocator wastes is the cluster's slack. */
#include <string.h>

#include "planner/schedule/schedule.h"

typedef struct {
    int64_t start, stop;
} hole;

typedef struct {
    sbp_arena *arena;
    SBP_LIST(hole) holes; /* in order, and apart; the last is endless */
    int64_t peak;
    bool only_counts;
    int64_t live; /* if so */
} heap;

static void remove_hole(heap *h, int index)
{
    h->holes.count--;
    memmove(&h->holes.at[index], &h->holes.at[index + 1],
            (size_t)(h->holes.count - index) * sizeof(hole));
}

static void take(heap *h, sbp_buffer *buffer)
{
    int64_t size = sbp_buffer_padded_bytes(buffer);
    if (h->only_counts) {
        buffer->offset_bytes = h->live;
        h->live = sbp_min(h->live + size, INT64_MAX / 2);
        h->peak = sbp_max(h->peak, h->live);
        return;
    }
    hole *holes = h->holes.at;
    int best = h->holes.count - 1;
    for (int i = best - 1; i >= 0; i--) {
        int64_t room = holes[i].stop - holes[i].start;
        if (room >= size && room <= holes[best].stop - holes[best].start)
            best = i;
    }
    buffer->offset_bytes = holes[best].start;
    holes[best].start = sbp_min(holes[best].start + size, INT64_MAX / 2);
    h->peak = sbp_max(h->peak, holes[best].start);
    if (holes[best].start == holes[best].stop)
        remove_hole(h, best);
}

static void give_back(heap *h, const sbp_buffer *buffer)
{
    if (h->only_counts) {
        h->live -= sbp_buffer_padded_bytes(buffer);
        return;
    }
    hole freed = {buffer->offset_bytes, buffer->offset_bytes + sbp_buffer_padded_bytes(buffer)};
    SBP_PUSH(h->arena, h->holes);
    hole *holes = h->holes.at;
    int i = h->holes.count - 1;
    for (; i > 0 && holes[i - 1].start >= freed.start; i--)
        holes[i] = holes[i - 1];
    holes[i] = freed;
    for (int left = i; left >= i - 1 && left >= 0; left--)
        if (left + 1 < h->holes.count && holes[left].stop >= holes[left + 1].start) {
            holes[left].stop = holes[left + 1].stop;
            remove_hole(h, left + 1);
        }
}

typedef struct {
    sbp_schedule *schedule;
    int *mentions_left; /* by buffer */
    bool *placed;
    heap heap;
} placing;

static void place_lasting(placing *p, sbp_stage *stage)
{
    sbp_buffer *buffers = p->schedule->buffers.at;
    for (int b = stage->first_buffer; b < stage->first_buffer + stage->buffers; b++) {
        p->placed[b] = buffers[b].use < SBP_USE_ACTIVATIONS;
        p->mentions_left[b] = p->placed[b] || buffers[b].is_result;
        if (p->placed[b] && buffers[b].within < 0) {
            take(&p->heap, &buffers[b]);
            stage->bytes_for[buffers[b].use] += p->heap.peak - buffers[b].offset_bytes;
        }
    }
    for (int b = stage->first_buffer; b < stage->first_buffer + stage->buffers; b++)
        if (buffers[b].within >= 0)
            buffers[b].offset_bytes += buffers[buffers[b].within].offset_bytes;
}

/* Returns their bytes. */
static int64_t place_pools(placing *p, sbp_stage *stage)
{
    int64_t before = p->heap.peak;
    for (sbp_pool *pool = stage->pools.at; pool < SBP_END(stage->pools); pool++) {
        sbp_buffer all = {.size_bytes = sbp_cost_times(pool->slot_bytes, pool->slots)};
        take(&p->heap, &all);
        pool->offset_bytes = all.offset_bytes;
    }
    for (const sbp_pooled *b = stage->pooled.at; b < SBP_END(stage->pooled); b++) {
        p->placed[b->buffer] = true;
        p->mentions_left[b->buffer] = 1;
    }
    return p->heap.peak - before;
}

static void place_by_lifetime(placing *p, const sbp_stage *stage)
{
    sbp_buffer *buffers = p->schedule->buffers.at;
    const sbp_instruction *list = p->schedule->instructions.at;
    int end = stage->first_instruction + stage->instructions;
    for (int i = stage->first_instruction; i < end; i++)
        SBP_EACH_SLOT (slot, &list[i])
            p->mentions_left[list[i].buffer[slot]]++;
    for (int first = stage->first_instruction, stop = 0; first < end; first = stop) {
        stop = first + (int)sbp_max(1, list[first].chain);
        for (int i = first; i < stop; i++)
            SBP_EACH_SLOT (slot, &list[i]) {
                int b = list[i].buffer[slot];
                if (p->placed[b])
                    continue;
                take(&p->heap, &buffers[b]);
                p->placed[b] = true;
                buffers[b].taken_at = i;
                buffers[b].freed_at = end;
            }
        for (int i = first; i < stop; i++)
            SBP_EACH_SLOT (slot, &list[i]) {
                int b = list[i].buffer[slot];
                if (--p->mentions_left[b] > 0)
                    continue;
                give_back(&p->heap, &buffers[b]);
                buffers[b].freed_at = stop;
            }
    }
}

/* While a chunk works on one micro-batch, the others' activations wait. */
static int64_t waiting_bytes(const sbp_schedule *schedule, int s, int64_t held_bytes)
{
    int64_t most = 0;
    for (int c = s; c < sbp_pipeline_chunks(&schedule->pipeline); c += schedule->pipeline.stages)
        most = sbp_max(most, schedule->chunk_cost[c].held_bytes);
    return held_bytes - most;
}

void sbp_schedule_place(sbp_schedule *schedule, sbp_arena *arena, const sbp_request *request)
{
    int64_t micro_batches = request->accumulation;
    sbp_arena *scratch = sbp_arena_child(arena);
    placing p = {.schedule = schedule,
                 .mentions_left = SBP_NEW(scratch, int, schedule->buffers.count),
                 .placed = SBP_NEW(scratch, bool, schedule->buffers.count)};
    for (int s = 0; s < schedule->pipeline.stages; s++) {
        sbp_stage *stage = &schedule->stage[s];
        p.heap = (heap){.arena = scratch, .only_counts = sbp_runs_on_pytorch(&request->software)};
        *SBP_PUSH(scratch, p.heap.holes) = (hole){0, INT64_MAX};
        place_lasting(&p, stage);
        int64_t held =
            sbp_pipeline_held_bytes(&schedule->pipeline, micro_batches, s, schedule->chunk_cost);
        int64_t lasting = p.heap.peak;
        if (p.heap.only_counts) {
            take(&p.heap, &(sbp_buffer){.size_bytes = waiting_bytes(schedule, s, held)});
        } else if (schedule->pipeline.stages > 1) {
            sbp_schedule_pool(schedule, arena, s, micro_batches);
            held = place_pools(&p, stage);
        }
        place_by_lifetime(&p, stage);
        stage->peak_bytes = p.heap.peak;
        stage->bytes_for[SBP_USE_ACTIVATIONS] = held;
        stage->bytes_for[SBP_USE_WORKING] = p.heap.peak - lasting - held;
        if (stage->peak_bytes > schedule->peak_bytes) {
            schedule->peak_bytes = stage->peak_bytes;
            memcpy(schedule->bytes_for, stage->bytes_for, sizeof stage->bytes_for);
        }
    }
    sbp_arena_free(scratch);
}
