/* Hands out the slots of the stage's pools, as planner/schedule/pools.c has counted them. */
#include <assert.h>

#include "runtime/executor/task.h"

typedef struct {
    int64_t *offsets_bytes; /* of its free slots */
    int64_t count;
} free_slots;

typedef SBP_LIST(const sbp_pooled *) pooled_list;

struct sbp_slots {
    free_slots *of_pool;
    pooled_list *taken, *freed; /* by chunk and phase */
};

static const sbp_stage *stage_of(const sbp_executor *e)
{
    return &e->plan->schedule.stage[e->stage];
}

void sbp_slots_reset(const sbp_executor *e)
{
    const sbp_stage *stage = stage_of(e);
    for (int p = 0; p < stage->pools.count; p++) {
        const sbp_pool *pool = &stage->pools.at[p];
        free_slots *own = &e->slots->of_pool[p];
        for (own->count = 0; own->count < pool->slots; own->count++)
            own->offsets_bytes[own->count] = pool->offset_bytes + own->count * pool->slot_bytes;
    }
}

static void count_in_flight(sbp_executor *e, sbp_arena *arena, int chunks)
{
    int64_t *live = SBP_NEW(arena, int64_t, chunks);
    e->in_flight = SBP_NEW(arena, int64_t, chunks);
    for (const sbp_turn *action = e->actions.at; action < SBP_END(e->actions); action++) {
        live[action->chunk] +=
            (action->phase == SBP_PHASE_RECEIVE) - (action->phase == SBP_PHASE_DRAIN);
        e->in_flight[action->chunk] = sbp_max(e->in_flight[action->chunk], live[action->chunk]);
    }
}

void sbp_slots_prepare(sbp_executor *e, sbp_arena *arena)
{
    const sbp_schedule *schedule = &e->plan->schedule;
    const sbp_stage *stage = stage_of(e);
    int chunks = sbp_pipeline_chunks(&schedule->pipeline);
    sbp_slots *slots = e->slots = SBP_NEW(arena, sbp_slots, 1);
    count_in_flight(e, arena, chunks);
    e->places = SBP_NEW(arena, sbp_slot_ring, schedule->buffers.count);
    slots->of_pool = SBP_NEW(arena, free_slots, stage->pools.count);
    slots->taken = SBP_NEW(arena, pooled_list, chunks * SBP_PHASES);
    slots->freed = SBP_NEW(arena, pooled_list, chunks * SBP_PHASES);
    for (int p = 0; p < stage->pools.count; p++)
        slots->of_pool[p].offsets_bytes = SBP_NEW(arena, int64_t, stage->pools.at[p].slots);
    for (const sbp_pooled *b = stage->pooled.at; b < SBP_END(stage->pooled); b++) {
        int64_t count = e->in_flight[b->chunk];
        e->places[b->buffer] = (sbp_slot_ring){SBP_NEW(arena, int64_t, count), count};
        *SBP_PUSH(arena, slots->taken[b->chunk * SBP_PHASES + (int)b->first]) = b;
        *SBP_PUSH(arena, slots->freed[b->chunk * SBP_PHASES + (int)b->last]) = b;
    }
}

void sbp_slots_take(const sbp_executor *e, sbp_turn action)
{
    const pooled_list *list = &e->slots->taken[action.chunk * SBP_PHASES + (int)action.phase];
    for (int i = 0; i < list->count; i++) {
        free_slots *pool = &e->slots->of_pool[list->at[i]->pool];
        const sbp_slot_ring *ring = &e->places[list->at[i]->buffer];
        assert(pool->count > 0);
        ring->offset_bytes[action.micro_batch % ring->count] = pool->offsets_bytes[--pool->count];
    }
}

void sbp_slots_free(const sbp_executor *e, sbp_turn action)
{
    const pooled_list *list = &e->slots->freed[action.chunk * SBP_PHASES + (int)action.phase];
    for (int i = 0; i < list->count; i++) {
        free_slots *pool = &e->slots->of_pool[list->at[i]->pool];
        const sbp_slot_ring *ring = &e->places[list->at[i]->buffer];
        pool->offsets_bytes[pool->count++] = ring->offset_bytes[action.micro_batch % ring->count];
    }
}
