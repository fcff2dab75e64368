#include "planner/pipeline.h"

#include "planner/solver/problem.h"

/* A pipeline repeats itself once it is full, which takes fewer rounds than this. A round is as many
 * micro-batches as there are stages. */
enum { ROUNDS_TO_FILL = 3 };

const char *const sbp_pipeline_names[] = {"1f1b", "interleaved", "zero_bubble", NULL};

int sbp_pipeline_chunk_of(const sbp_pipeline *pipeline, int block)
{
    int low = 0;
    for (int high = sbp_pipeline_chunks(pipeline); high - low > 1;) {
        int chunk = (low + high) / 2;
        if (pipeline->first_block[chunk] <= block)
            low = chunk;
        else
            high = chunk;
    }
    return low;
}

/* The forward passes that come before the first pair of a forward and a backward one. */
static int64_t warm_up(const sbp_pipeline *p, int64_t micro_batches, int stage)
{
    int64_t later = p->stages - 1 - stage;
    int64_t laps = p->interleave - 1;
    return sbp_min(micro_batches * p->interleave, laps ? 2 * later + laps * p->stages : later);
}

/* A round of micro-batches goes through one chunk, and then through the stage's next. */
static sbp_turn nth_pass(const sbp_pipeline *p, int stage, int64_t n, bool is_backward)
{
    sbp_phase phase = is_backward ? SBP_PHASE_BACKWARD : SBP_PHASE_FORWARD;
    if (p->interleave == 1)
        return (sbp_turn){.chunk = stage, .micro_batch = n, .phase = phase};
    int lap = (int)(n / p->stages % p->interleave);
    return (sbp_turn){.chunk = (is_backward ? p->interleave - 1 - lap : lap) * p->stages + stage,
                      .micro_batch = n / sbp_pipeline_chunks(p) * p->stages + n % p->stages,
                      .phase = phase};
}

static sbp_turn pass_at(const sbp_pipeline *pipeline, int64_t micro_batches, int stage,
                        int64_t index)
{
    int64_t passes = micro_batches * pipeline->interleave;
    int64_t ahead = warm_up(pipeline, micro_batches, stage);
    int64_t paired = index - ahead;
    if (paired < 0)
        return nth_pass(pipeline, stage, index, false);
    if (paired >= 2 * (passes - ahead))
        return nth_pass(pipeline, stage, index - passes, true);
    return nth_pass(pipeline, stage, paired / 2 + (paired % 2 ? 0 : ahead), paired % 2);
}

/* The weights' turn of micro-batch m follows the backward pass of m + lag, or else the last. */
static int64_t weights_turn_index(const sbp_pipeline *p, int64_t micro_batches, int stage,
                                  int64_t m)
{
    int64_t backward = sbp_min(micro_batches, m + sbp_pipeline_lag(p, micro_batches, stage) + 1);
    return m + backward + sbp_min(micro_batches, backward + warm_up(p, micro_batches, stage));
}

sbp_turn sbp_pipeline_turn(const sbp_pipeline *pipeline, int64_t micro_batches, int stage,
                           int64_t index)
{
    int64_t earlier = 0; /* turns of the weights */
    for (int64_t high = pipeline->splits_backward ? micro_batches : 0; earlier < high;) {
        int64_t m = (earlier + high) / 2;
        int64_t own = weights_turn_index(pipeline, micro_batches, stage, m);
        if (own == index)
            return (sbp_turn){.chunk = stage, .phase = SBP_PHASE_WEIGHTS, .micro_batch = m};
        if (own < index)
            earlier = m + 1;
        else
            high = m;
    }
    return pass_at(pipeline, micro_batches, stage, index - earlier);
}

int64_t sbp_pipeline_in_flight(const sbp_pipeline *pipeline, int64_t micro_batches, int chunk)
{
    int64_t stages = pipeline->stages;
    int64_t round = sbp_pipeline_chunks(pipeline);
    int64_t passes = sbp_min(micro_batches * pipeline->interleave,
                             warm_up(pipeline, micro_batches, chunk % pipeline->stages) + 1);
    return passes / round * stages +
           sbp_min(stages, sbp_max(0, passes % round - chunk / stages * stages));
}

int64_t sbp_pipeline_shortened(const sbp_pipeline *p, int64_t micro_batches)
{
    return sbp_min(micro_batches, (int64_t)ROUNDS_TO_FILL * p->stages + micro_batches % p->stages);
}

int64_t sbp_pipeline_held_bytes(const sbp_pipeline *pipeline, int64_t micro_batches, int stage,
                                const sbp_chunk_cost *chunk)
{
    int64_t few = sbp_pipeline_shortened(pipeline, micro_batches);
    int64_t held = 0;
    int64_t most = 0;
    for (int64_t i = 0; i < 2 * few * pipeline->interleave && most < SBP_FORBIDDEN; i++) {
        sbp_turn turn = pass_at(pipeline, few, stage, i);
        held += (turn.phase == SBP_PHASE_BACKWARD ? -1 : 1) * chunk[turn.chunk].held_bytes;
        most = sbp_max(most, held);
    }
    return most;
}

int64_t sbp_pipeline_busy_ns(const sbp_pipeline *pipeline, int64_t micro_batches, int stage,
                             const sbp_chunk_cost *chunk)
{
    int64_t ns = chunk[stage].reduce_ns + chunk[stage].update_ns;
    for (int c = stage; c < sbp_pipeline_chunks(pipeline); c += pipeline->stages)
        for (int last = 0; last < 2; last++) {
            int64_t each =
                chunk[c].forward_ns + chunk[c].backward_ns[last] + chunk[c].after_ns[last];
            ns = sbp_cost_add(ns, sbp_cost_times(each, last ? 1 : micro_batches - 1));
        }
    return ns;
}

int64_t sbp_turn_ns(const sbp_pipeline *pipeline, const sbp_chunk_cost *cost, sbp_phase phase,
                    bool is_last)
{
    if (phase == SBP_PHASE_FORWARD)
        return cost->forward_ns;
    if (phase == SBP_PHASE_WEIGHTS)
        return cost->after_ns[is_last];
    return cost->backward_ns[is_last] + (pipeline->splits_backward ? 0 : cost->after_ns[is_last]);
}

typedef struct {
    const sbp_pipeline *pipeline;
    const sbp_chunk_cost *chunk;
    int64_t micro_batches;
    int64_t *next, *now;    /* by stage */
    int64_t (*handed)[2];   /* when each forward and each backward pass gave its result, plus 1 */
    sbp_timeline *timeline; /* to fill in, or NULL */
} simulation;

/* False if the stage has finished, or must wait for a turn that another has not taken yet. */
static bool take_turn(const simulation *s, int stage)
{
    int64_t m = s->micro_batches;
    if (s->next[stage] == sbp_pipeline_turns(s->pipeline, m))
        return false;
    sbp_turn turn = sbp_pipeline_turn(s->pipeline, m, stage, s->next[stage]);
    bool is_backward = turn.phase == SBP_PHASE_BACKWARD;
    bool hands_on = turn.phase != SBP_PHASE_WEIGHTS;
    int source = turn.chunk + (is_backward ? 1 : -1);
    bool is_end = !hands_on || source < 0 || source == sbp_pipeline_chunks(s->pipeline);
    int64_t arrival = is_end ? 0 : s->handed[source * m + turn.micro_batch][is_backward] - 1;
    if (arrival < 0)
        return false;
    const sbp_chunk_cost *cost = &s->chunk[turn.chunk];
    bool last = turn.micro_batch == m - 1;
    int64_t start = sbp_max(s->now[stage], arrival);
    if (s->timeline)
        s->timeline->start_ns[stage * s->timeline->turns + s->next[stage]] = start;
    s->now[stage] = sbp_cost_add(start, sbp_turn_ns(s->pipeline, cost, turn.phase, last));
    if (hands_on)
        s->handed[turn.chunk * m + turn.micro_batch][is_backward] =
            sbp_cost_add(start, is_backward ? cost->backward_ns[last] : cost->forward_ns) + 1;
    s->next[stage]++;
    return true;
}

static int64_t simulate(sbp_arena *arena, const sbp_pipeline *pipeline, int64_t micro_batches,
                        const sbp_chunk_cost *chunk, sbp_timeline *timeline)
{
    sbp_arena *scratch = sbp_arena_child(arena);
    int stages = pipeline->stages;
    const simulation s = {
        .pipeline = pipeline,
        .chunk = chunk,
        .micro_batches = micro_batches,
        .next = SBP_NEW(scratch, int64_t, stages),
        .now = timeline ? timeline->finished_ns : SBP_NEW(scratch, int64_t, stages),
        .handed = sbp_alloc(scratch, (size_t)(sbp_pipeline_chunks(pipeline) * micro_batches),
                            sizeof *s.handed),
        .timeline = timeline};
    for (bool moved = true, down = true; moved; down = !down) {
        moved = false;
        for (int i = 0; i < stages; i++)
            while (take_turn(&s, down ? i : stages - 1 - i))
                moved = true;
    }
    int64_t met = 0;
    int64_t update = 0;
    for (int stage = 0; stage < stages; stage++) {
        met = sbp_max(met, s.now[stage] + chunk[stage].reduce_ns);
        update = sbp_max(update, chunk[stage].update_ns);
    }
    sbp_arena_free(scratch);
    if (timeline)
        timeline->met_ns = met;
    return sbp_cost_add(met, update);
}

sbp_timeline sbp_pipeline_timeline(sbp_arena *arena, const sbp_pipeline *pipeline,
                                   int64_t micro_batches, const sbp_chunk_cost *chunk)
{
    enum { MOST_SHOWN_IN_FULL = 32 };
    int64_t few = micro_batches <= MOST_SHOWN_IN_FULL
                      ? micro_batches
                      : sbp_pipeline_shortened(pipeline, micro_batches);
    int64_t turns = sbp_pipeline_turns(pipeline, few);
    sbp_timeline timeline = {.micro_batches = few,
                             .turns = turns,
                             .start_ns = SBP_NEW(arena, int64_t, turns * pipeline->stages),
                             .finished_ns = SBP_NEW(arena, int64_t, pipeline->stages)};
    timeline.step_ns = simulate(arena, pipeline, few, chunk, &timeline);
    return timeline;
}

int64_t sbp_pipeline_work(const sbp_pipeline *pipeline, int64_t micro_batches)
{
    enum { WORK_OF_A_TURN = 12 };
    int64_t few = sbp_pipeline_shortened(pipeline, micro_batches);
    int64_t simulated = few == micro_batches ? few : 2 * few + pipeline->stages;
    return WORK_OF_A_TURN * sbp_pipeline_turns(pipeline, simulated) * pipeline->stages;
}

/* Every further round takes what the last simulated one took, and at least what a stage needs. */
int64_t sbp_pipeline_step_ns(sbp_arena *arena, const sbp_pipeline *pipeline, int64_t micro_batches,
                             const sbp_chunk_cost *chunk)
{
    int64_t few = sbp_pipeline_shortened(pipeline, micro_batches);
    int64_t ns = simulate(arena, pipeline, few, chunk, NULL);
    if (few == micro_batches)
        return ns;
    int64_t more = few + pipeline->stages;
    int64_t longer = simulate(arena, pipeline, more, chunk, NULL);
    int64_t round = longer - ns;
    for (int stage = 0; stage < pipeline->stages; stage++)
        round = sbp_max(round, sbp_pipeline_busy_ns(pipeline, more, stage, chunk) -
                                   sbp_pipeline_busy_ns(pipeline, few, stage, chunk));
    return sbp_cost_add(longer, sbp_cost_times(round, (micro_batches - more) / pipeline->stages));
}
