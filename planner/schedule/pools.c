/* Finds the buffers of a stage that outlive a turn, and how many slots of each size they need. Like
 * layers have like sizes, so chunks share their slots, and no slot has room to spare. */
#include "planner/schedule/schedule.h"

typedef struct {
    bool is_named;
    sbp_pooled span;
} lifetime;

static void find_lifetimes(lifetime *of, const sbp_schedule *schedule, int s)
{
    const sbp_pipeline *pipeline = &schedule->pipeline;
    for (int c = sbp_pipeline_chunks(pipeline) - pipeline->stages + s; c >= 0;
         c -= pipeline->stages)
        for (sbp_phase phase = 0; phase < SBP_PHASES; phase++) {
            const int *start = &schedule->chunk[c].phase_start[phase];
            for (int i = start[0]; i < start[1]; i++)
                SBP_EACH_SLOT (slot, &schedule->instructions.at[i]) {
                    int b = schedule->instructions.at[i].buffer[slot];
                    lifetime *own = &of[b - schedule->stage[s].first_buffer];
                    if (!own->is_named)
                        *own = (lifetime){true, {.buffer = b, .chunk = c, .first = phase}};
                    own->span.last = phase;
                }
        }
}

static int pool_of(sbp_stage *stage, sbp_arena *arena, int64_t slot_bytes)
{
    int p = 0;
    while (p < stage->pools.count && stage->pools.at[p].slot_bytes != slot_bytes)
        p++;
    if (p == stage->pools.count)
        SBP_PUSH(arena, stage->pools)->slot_bytes = slot_bytes;
    return p;
}

static void count_slots(sbp_stage *stage, const sbp_pipeline *pipeline, sbp_actions actions,
                        sbp_arena *scratch)
{
    enum { TAKEN, FREED };
    int64_t pools = stage->pools.count;
    int(*change)[2] =
        sbp_alloc(scratch, (size_t)(pools * pipeline->interleave * SBP_PHASES), sizeof *change);
    int64_t *live = SBP_NEW(scratch, int64_t, pools);
    for (const sbp_pooled *b = stage->pooled.at; b < SBP_END(stage->pooled); b++) {
        int64_t first = (int64_t)(b->chunk / pipeline->stages) * SBP_PHASES;
        change[(first + b->first) * pools + b->pool][TAKEN]++;
        change[(first + b->last) * pools + b->pool][FREED]++;
    }
    for (const sbp_turn *action = actions.at; action < SBP_END(actions); action++) {
        int64_t first = (action->chunk / pipeline->stages * SBP_PHASES + action->phase) * pools;
        for (int p = 0; p < pools; p++) {
            live[p] += change[first + p][TAKEN];
            stage->pools.at[p].slots = sbp_max(stage->pools.at[p].slots, live[p]);
            live[p] -= change[first + p][FREED];
        }
    }
}

/* What stays until the step's own phases is made by the last micro-batch alone. */
void sbp_schedule_pool(sbp_schedule *schedule, sbp_arena *arena, int s, int64_t micro_batches)
{
    const sbp_pipeline *pipeline = &schedule->pipeline;
    sbp_stage *stage = &schedule->stage[s];
    sbp_arena *scratch = sbp_arena_child(arena);
    lifetime *of = SBP_NEW(scratch, lifetime, stage->buffers);
    find_lifetimes(of, schedule, s);
    for (lifetime *own = of; own < of + stage->buffers; own++) {
        sbp_buffer *buffer = &schedule->buffers.at[own->span.buffer];
        if (!own->is_named || buffer->use < SBP_USE_ACTIVATIONS ||
            own->span.last >= SBP_PHASE_REDUCE ||
            !sbp_pipeline_parts(pipeline, own->span.first, own->span.last))
            continue;
        buffer->use = SBP_USE_ACTIVATIONS;
        own->span.pool = pool_of(stage, arena, sbp_buffer_padded_bytes(buffer));
        *SBP_PUSH(arena, stage->pooled) = own->span;
    }
    count_slots(
        stage, pipeline,
        sbp_pipeline_actions(scratch, pipeline, sbp_pipeline_shortened(pipeline, micro_batches), s),
        scratch);
    sbp_arena_free(scratch);
}
