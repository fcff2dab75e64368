/* Puts the transfers between a stage's turns.
 *
 * Each turn has a tick, as if all stages went in step, and a turn's result is used in the next
 * tick. Both ends make a transfer between those two ticks, in an order that all stages share. So
 * the earliest transfer that is not done always has both its ends ready. */
#include "planner/pipeline.h"

/* What a stage may do in a tick, in its order. */
enum {
    WEIGHTS,
    WEIGHTS_DRAIN,
    FORWARD,
    LAST_SEND, /* the last chunk has no other end to wait for, and turns round at once */
    LAST_AWAIT,
    BACKWARD,
    ACTIVATIONS,                 /* a send and a receive, */
    GRADIENTS = ACTIVATIONS + 2, /* and likewise */
    DRAIN = GRADIENTS + 2,
    PLACES
};

/* A stage takes a forward pass in one tick, and a backward one in the next. The weights' turn comes
 * before the forward pass. */
static int64_t alternating_tick(const sbp_pipeline *p, int stage, sbp_turn turn)
{
    int64_t backward = 2 * turn.micro_batch + 2L * p->stages - 1 - stage;
    if (turn.phase == SBP_PHASE_FORWARD)
        return 2 * turn.micro_batch + stage;
    return turn.phase == SBP_PHASE_BACKWARD ? backward : backward + 2L * stage + 1;
}

/* A stage takes both in each tick. */
static int64_t paired_tick(const sbp_pipeline *p, int stage, sbp_turn turn)
{
    int64_t stages = p->stages;
    int64_t lap = turn.chunk / stages;
    int64_t first = turn.micro_batch / stages * sbp_pipeline_chunks(p) + turn.micro_batch % stages;
    if (turn.phase == SBP_PHASE_FORWARD)
        return first + lap * stages + stage;
    return first + (2L * p->interleave - lap) * stages - 2 - stage;
}

#define BEGINS(phase) (1U << SBP_PHASE_##phase)

static const struct {
    int64_t (*tick)(const sbp_pipeline *p, int stage, sbp_turn turn);
    unsigned after_others; /* the phases before which another turn may come */
} schedules[] = {
    [SBP_1F1B] = {alternating_tick, BEGINS(FORWARD) | BEGINS(AWAIT)},
    [SBP_INTERLEAVED] = {paired_tick,
                         BEGINS(FORWARD) | BEGINS(SEND) | BEGINS(AWAIT) | BEGINS(BACKWARD)},
    [SBP_ZERO_BUBBLE] = {alternating_tick, BEGINS(FORWARD) | BEGINS(AWAIT) | BEGINS(WEIGHTS)}};

bool sbp_pipeline_parts(const sbp_pipeline *pipeline, sbp_phase earlier, sbp_phase later)
{
    return schedules[sbp_pipeline_kind_of(pipeline)].after_others &
           ((2U << later) - (2U << earlier));
}

/* Even stages send first, so that a ring of them takes two steps. */
static bool sends_first(const sbp_pipeline *p, int stage, int direction)
{
    int sender = (stage - direction + p->stages) % p->stages;
    return stage % 2 != sender % 2 ? stage % 2 == 0 : stage < sender;
}

static sbp_turn in_phase(sbp_turn turn, sbp_phase phase)
{
    turn.phase = phase;
    return turn;
}

/* `tick` has the places of the turn's own, and those of the tick before it lie just before. */
static void place_turn(sbp_turn *tick, const sbp_pipeline *p, int stage, sbp_turn turn)
{
    if (turn.phase == SBP_PHASE_WEIGHTS) {
        tick[WEIGHTS] = turn;
        tick[WEIGHTS_DRAIN] = in_phase(turn, SBP_PHASE_DRAIN);
        return;
    }
    bool is_forward = turn.phase == SBP_PHASE_FORWARD;
    bool is_first = sends_first(p, stage, is_forward ? 1 : -1);
    int transfers = is_forward ? ACTIVATIONS : GRADIENTS;
    bool is_last = turn.chunk == sbp_pipeline_chunks(p) - 1;
    int before = is_last && !is_forward ? LAST_AWAIT : transfers + is_first - PLACES;
    int after = is_last && is_forward ? LAST_SEND : transfers + !is_first;
    tick[before] = in_phase(turn, turn.phase - 1);
    tick[is_forward ? FORWARD : BACKWARD] = turn;
    tick[after] = in_phase(turn, turn.phase + 1);
    if (!is_forward && !p->splits_backward)
        tick[DRAIN] = in_phase(turn, SBP_PHASE_DRAIN);
}

sbp_actions sbp_pipeline_actions(sbp_arena *arena, const sbp_pipeline *pipeline,
                                 int64_t micro_batches, int stage)
{
    __typeof__(schedules->tick) tick_of = schedules[sbp_pipeline_kind_of(pipeline)].tick;
    int64_t turns = sbp_pipeline_turns(pipeline, micro_batches);
    int64_t last =
        tick_of(pipeline, stage, sbp_pipeline_turn(pipeline, micro_batches, stage, turns - 1));
    int64_t places = (last + 2) * PLACES;
    sbp_actions all = {.at = SBP_NEW(arena, sbp_turn, places)};
    for (int64_t i = 0; i < places; i++)
        all.at[i].phase = SBP_PHASES;
    for (int64_t i = 0; i < turns; i++) {
        const sbp_turn turn = sbp_pipeline_turn(pipeline, micro_batches, stage, i);
        place_turn(all.at + (tick_of(pipeline, stage, turn) + 1) * PLACES, pipeline, stage, turn);
    }
    for (int64_t i = 0; i < places; i++)
        if (all.at[i].phase != SBP_PHASES)
            all.at[all.count++] = all.at[i];
    all.capacity = all.count;
    return all;
}
