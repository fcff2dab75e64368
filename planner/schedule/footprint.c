/* Memory over a step. A buffer counts from the first instruction that names it to the last, so the
 * arena, which also has holes and whole slots, is at least the most that this finds. */
#include "planner/schedule/schedule.h"

typedef struct {
    const sbp_schedule *schedule;
    const sbp_stage *stage;
    /* By the stage's instructions, for an earlier micro-batch and for the last. */
    sbp_footprint *taken[2], *freed[2];
    sbp_footprint live, *most;
    int count, column; /* the last that has been reached */
    double ns_each;
} replay;

static int64_t *share_of(sbp_footprint *footprint, const sbp_buffer *buffer)
{
    return buffer->use == SBP_USE_ACTIVATIONS ? &footprint->activations_bytes
                                              : &footprint->working_bytes;
}

static void find_lifetimes(replay *r, sbp_arena *arena, bool last)
{
    const sbp_stage *stage = r->stage;
    const sbp_instruction *list = r->schedule->instructions.at + stage->first_instruction;
    int(*span)[2] = sbp_alloc(arena, (size_t)stage->buffers, sizeof *span); /* plus 1 */
    r->taken[last] = SBP_NEW(arena, sbp_footprint, stage->instructions);
    r->freed[last] = SBP_NEW(arena, sbp_footprint, stage->instructions);
    for (int i = 0; i < stage->instructions; i++)
        SBP_EACH_SLOT (slot, &list[i])
            if (last || !list[i].once) {
                int *own = span[list[i].buffer[slot] - stage->first_buffer];
                if (!own[0])
                    own[0] = i + 1;
                own[1] = i + 1;
            }
    for (int b = 0; b < stage->buffers; b++) {
        const sbp_buffer *buffer = &r->schedule->buffers.at[stage->first_buffer + b];
        if (buffer->use < SBP_USE_ACTIVATIONS || !span[b][0])
            continue;
        int end = last && buffer->is_result ? stage->instructions : span[b][1];
        *share_of(&r->taken[last][span[b][0] - 1], buffer) += sbp_buffer_padded_bytes(buffer);
        *share_of(&r->freed[last][end - 1], buffer) += sbp_buffer_padded_bytes(buffer);
    }
}

static int64_t total(sbp_footprint footprint)
{
    return footprint.activations_bytes + footprint.working_bytes;
}

/* What is live now stays so until `ns`. */
static void hold_until(replay *r, int64_t ns)
{
    int stop = (int)sbp_min(r->count - 1, (int64_t)((double)ns / r->ns_each));
    for (int c = r->column; c <= stop; c++)
        if (total(r->live) > total(r->most[c]))
            r->most[c] = r->live;
    r->column = (int)sbp_max(r->column, stop);
}

static void play(replay *r, const int *start, sbp_phase first, sbp_phase stop, bool last,
                 int64_t ns)
{
    hold_until(r, ns);
    for (int i = start[first]; i < start[stop]; i++) {
        sbp_footprint taken = r->taken[last][i - r->stage->first_instruction];
        sbp_footprint freed = r->freed[last][i - r->stage->first_instruction];
        r->live.activations_bytes += taken.activations_bytes;
        r->live.working_bytes += taken.working_bytes;
        hold_until(r, ns += r->schedule->instructions.at[i].took_ns[last]);
        r->live.activations_bytes -= freed.activations_bytes;
        r->live.working_bytes -= freed.working_bytes;
    }
}

sbp_footprint *sbp_schedule_footprint(sbp_arena *arena, const sbp_schedule *schedule, int stage,
                                      const sbp_timeline *timeline, int count)
{
    sbp_arena *scratch = sbp_arena_child(arena);
    replay r = {.schedule = schedule,
                .stage = &schedule->stage[stage],
                .most = SBP_NEW(arena, sbp_footprint, count),
                .count = count,
                .ns_each = (double)sbp_max(1, timeline->step_ns) / count};
    find_lifetimes(&r, scratch, false);
    find_lifetimes(&r, scratch, true);
    for (int64_t i = 0; i < timeline->turns; i++) {
        sbp_turn turn = sbp_pipeline_turn(&schedule->pipeline, timeline->micro_batches, stage, i);
        bool is_forward = turn.phase == SBP_PHASE_FORWARD;
        bool drains = schedule->pipeline.splits_backward == (turn.phase == SBP_PHASE_WEIGHTS);
        play(&r, schedule->chunk[turn.chunk].phase_start,
             turn.phase == SBP_PHASE_WEIGHTS ? turn.phase : turn.phase - 1,
             is_forward || !drains ? turn.phase + 2 : SBP_PHASE_REDUCE,
             turn.micro_batch == timeline->micro_batches - 1,
             timeline->start_ns[stage * timeline->turns + i]);
    }
    const int *start = schedule->chunk[stage].phase_start;
    play(&r, start, SBP_PHASE_REDUCE, SBP_PHASE_TOTAL, true, timeline->finished_ns[stage]);
    play(&r, start, SBP_PHASE_TOTAL, SBP_PHASES, true, timeline->met_ns);
    sbp_arena_free(scratch);
    return r.most;
}
