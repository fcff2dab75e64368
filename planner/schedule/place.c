/* Lays all buffers out in one arena. Those that last the whole run come first. Each other lives
 * from the first instruction that names it to the last, and takes the smallest hole that it fits. A
 * chain runs as one, so its buffers are freed at its end. */
#include <string.h>

#include "planner/schedule/schedule.h"

typedef struct {
    int64_t start, stop;
} hole;

typedef struct {
    sbp_arena *arena;
    SBP_LIST(hole) holes; /* in order, and apart; the last is endless */
    int64_t peak;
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

void sbp_schedule_place(sbp_schedule *schedule, sbp_arena *arena)
{
    sbp_buffer *buffers = schedule->buffers.at;
    int *mentions_left = SBP_NEW(arena, int, schedule->buffers.count);
    bool *placed = SBP_NEW(arena, bool, schedule->buffers.count);
    heap h = {.arena = arena};
    *SBP_PUSH(arena, h.holes) = (hole){0, INT64_MAX};

    for (int b = 0; b < schedule->buffers.count; b++) {
        placed[b] = buffers[b].use != SBP_USE_ACTIVATIONS;
        mentions_left[b] = placed[b] || buffers[b].is_result;
        if (placed[b] && buffers[b].within < 0) {
            take(&h, &buffers[b]);
            schedule->bytes_for[buffers[b].use] += h.peak - buffers[b].offset_bytes;
        }
    }
    for (int b = 0; b < schedule->buffers.count; b++)
        if (buffers[b].within >= 0)
            buffers[b].offset_bytes += buffers[buffers[b].within].offset_bytes;
    int64_t lasting = h.peak;
    for (int i = 0; i < schedule->instructions.count; i++)
        for (int slot = 0; slot < SBP_SLOTS; slot++)
            if (schedule->instructions.at[i].buffer[slot] >= 0)
                mentions_left[schedule->instructions.at[i].buffer[slot]]++;

    for (int first = 0, stop = 0; first < schedule->instructions.count; first = stop) {
        stop = first + (int)sbp_max(1, schedule->instructions.at[first].chain);
        for (int i = first * SBP_SLOTS; i < stop * SBP_SLOTS; i++) {
            int b = schedule->instructions.at[i / SBP_SLOTS].buffer[i % SBP_SLOTS];
            if (b >= 0 && !placed[b]) {
                take(&h, &buffers[b]);
                placed[b] = true;
            }
        }
        for (int i = first * SBP_SLOTS; i < stop * SBP_SLOTS; i++) {
            int b = schedule->instructions.at[i / SBP_SLOTS].buffer[i % SBP_SLOTS];
            if (b >= 0 && --mentions_left[b] == 0)
                give_back(&h, &buffers[b]);
        }
    }
    schedule->peak_bytes = h.peak;
    schedule->bytes_for[SBP_USE_ACTIVATIONS] = h.peak - lasting;
}
