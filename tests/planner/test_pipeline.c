/* Pipelines against the formulas of Narayanan et al. (arXiv 2104.04473), and their cuts against
 * enumeration. */
#include "libsbp/base/random.h"
#include "planner/plan.h"
#include "tests/support/support.h"

enum { MOST_CHUNKS = 24, MOST_MICRO_BATCHES = 60 };

static void for_each_of(bool splits_backward,
                        void (*check)(const sbp_pipeline *, int micro_batches))
{
    for (int stages = 1 + splits_backward; stages <= 6; stages++)
        for (int interleave = 1; interleave <= (stages > 1 && !splits_backward ? 4 : 1);
             interleave++)
            for (int m = 1; m <= MOST_MICRO_BATCHES; m++)
                if (interleave == 1 || m % stages == 0)
                    check(&(sbp_pipeline){.stages = stages,
                                          .interleave = interleave,
                                          .splits_backward = splits_backward},
                          m);
}

static void for_each_pipeline(void (*check)(const sbp_pipeline *, int micro_batches))
{
    for_each_of(false, check);
}

static void check_turns(const sbp_pipeline *p, int micro_batches)
{
    for (int stage = 0; stage < p->stages; stage++) {
        int taken[MOST_CHUNKS][2] = {{0}};
        int backward = 0;
        for (int i = 0; i < 2 * p->interleave * micro_batches; i++) {
            sbp_turn turn = sbp_pipeline_turn(p, micro_batches, stage, i);
            bool is_backward = turn.phase == SBP_PHASE_BACKWARD;
            backward += is_backward;
            for (int c = stage; is_backward && backward == 1 && c < sbp_pipeline_chunks(p);
                 c += p->stages)
                assert_int_equal(taken[c][0], sbp_pipeline_in_flight(p, micro_batches, c));
            assert_int_equal(turn.chunk % p->stages, stage);
            assert_int_equal(turn.micro_batch, taken[turn.chunk][is_backward]++);
            assert_true(taken[turn.chunk][1] <= taken[turn.chunk][0]);
            assert_true(turn.micro_batch < micro_batches);
        }
    }
}

static void each_pass_is_taken_once_and_forward_first(void **state)
{
    (void)state;
    for_each_pipeline(check_turns);
}

static void check_formulas(const sbp_pipeline *p, int micro_batches)
{
    sbp_chunk_cost chunk[MOST_CHUNKS];
    for (int c = 0; c < MOST_CHUNKS; c++)
        chunk[c] = (sbp_chunk_cost){.forward_ns = 10, .backward_ns = {20, 20}, .held_bytes = 1};
    int passes = p->interleave * micro_batches;
    assert_int_equal(sbp_pipeline_step_ns(test_arena(), p, micro_batches, chunk),
                     30 * (passes + p->stages - 1));
    assert_int_equal(
        sbp_pipeline_held_bytes(p, micro_batches, 0, chunk),
        sbp_min(passes, sbp_pipeline_chunks(p) + (p->interleave > 1 ? p->stages - 1 : 0)));
}

static void equal_chunks_give_the_published_bubble_and_memory(void **state)
{
    (void)state;
    for_each_pipeline(check_formulas);
}

static void check_uneven(const sbp_pipeline *p, int micro_batches)
{
    sbp_chunk_cost chunk[MOST_CHUNKS];
    int64_t slowest = 0;
    for (int c = 0; c < MOST_CHUNKS; c++) {
        int64_t ns = 100 + (int64_t)(sbp_random((uint64_t)micro_batches, (uint64_t)c) % 200);
        chunk[c] = (sbp_chunk_cost){.forward_ns = ns, .backward_ns = {2 * ns, 2 * ns}};
        slowest = sbp_max(slowest, 3 * ns);
    }
    for (int stage = 0; stage < p->stages; stage++)
        assert_in_range(sbp_pipeline_step_ns(test_arena(), p, micro_batches, chunk),
                        sbp_pipeline_busy_ns(p, micro_batches, stage, chunk),
                        slowest * (p->interleave * micro_batches + p->stages - 1));
}

static void uneven_chunks_take_between_a_stages_work_and_the_slowest_pace(void **state)
{
    (void)state;
    for_each_pipeline(check_uneven);
}

/* Qi et al. (arXiv 2401.10241) give ZB-H1 a bubble of (p - 1)(F + B - W). */
static void check_zero_bubble(const sbp_pipeline *p, int micro_batches)
{
    sbp_chunk_cost chunk[MOST_CHUNKS];
    for (int c = 0; c < MOST_CHUNKS; c++)
        chunk[c] = (sbp_chunk_cost){.forward_ns = 10, .backward_ns = {12, 12}, .after_ns = {8, 8}};
    if (micro_batches >= p->stages)
        assert_int_equal(sbp_pipeline_step_ns(test_arena(), p, micro_batches, chunk),
                         30 * micro_batches + (p->stages - 1) * 14);
}

static void a_split_backward_gives_the_published_bubble(void **state)
{
    (void)state;
    for_each_of(true, check_zero_bubble);
}

/* The other end of a transfer; its chunk is -1 if the action needs none. */
static sbp_turn other_end(const sbp_pipeline *p, sbp_turn action)
{
    static const struct {
        int towards;
        sbp_phase phase;
    } ends[SBP_PHASES] = {[SBP_PHASE_RECEIVE] = {-1, SBP_PHASE_SEND},
                          [SBP_PHASE_SEND] = {1, SBP_PHASE_RECEIVE},
                          [SBP_PHASE_AWAIT] = {1, SBP_PHASE_RETURN},
                          [SBP_PHASE_RETURN] = {-1, SBP_PHASE_AWAIT}};
    int chunk = action.chunk + ends[action.phase].towards;
    bool is_transfer = chunk != action.chunk && chunk < sbp_pipeline_chunks(p);
    return (sbp_turn){.chunk = is_transfer ? chunk : -1,
                      .phase = ends[action.phase].phase,
                      .micro_batch = action.micro_batch};
}

/* Each send waits for its receiver. */
static void check_actions(const sbp_pipeline *p, int micro_batches)
{
    sbp_arena *arena = sbp_arena_child(test_arena());
    sbp_actions left[MOST_CHUNKS];
    int done[MOST_CHUNKS][MOST_MICRO_BATCHES] = {{0}}; /* the phases */
    for (int s = 0; s < p->stages; s++)
        left[s] = sbp_pipeline_actions(arena, p, micro_batches, s);
    for (int s = 0, stuck = 0; stuck < p->stages; s = (s + 1) % p->stages, stuck++) {
        const sbp_turn end = left[s].count ? other_end(p, *left[s].at) : (sbp_turn){0};
        sbp_actions *peer = end.chunk < 0 ? NULL : &left[end.chunk % p->stages];
        if (!left[s].count ||
            (peer && (!peer->count || peer->at->chunk != end.chunk ||
                      peer->at->phase != end.phase || peer->at->micro_batch != end.micro_batch)))
            continue;
        for (sbp_actions *own = &left[s]; own; own = own == peer ? NULL : peer) {
            int *phases = &done[own->at->chunk][own->at->micro_batch];
            *phases += *phases == SBP_PHASE_WEIGHTS && !p->splits_backward;
            assert_int_equal(own->at->phase, (*phases)++);
            own->at++;
            own->count--;
        }
        stuck = -1;
    }
    for (int c = 0; c < sbp_pipeline_chunks(p); c++)
        for (int m = 0; m < micro_batches; m++)
            assert_int_equal(done[c][m], SBP_PHASE_DRAIN + 1);
    sbp_arena_free(arena);
}

static void every_phase_is_run_in_order_and_no_stage_waits_for_ever(void **state)
{
    (void)state;
    for_each_of(false, check_actions);
    for_each_of(true, check_actions);
}

/* The head is as heavy as several layers, so even cuts are poor. */
static void the_chosen_cuts_are_as_good_as_any(void **state)
{
    (void)state;
    sbp_plan *plan = plan_of(
        NULL, "cluster.device=h100; model={model_type: gpt2, n_layer: 12, vocab_size: 30000};"
              "train={global_batch: 256, accumulation: 64, sequence_length: 1024};"
              "parallel={mesh: 1, stages: 3, schedule: 1f1b, strategy: data}");
    sbp_arena *arena = sbp_arena_child(test_arena());
    sbp_request request = plan->request;
    sbp_space *space = NULL;
    assert_ok(sbp_space_new(&space, arena, &request, (sbp_subspace){0}, &test_error));
    int64_t best = INT64_MAX;
    int64_t even = 0;
    for (int second = 1; second < 12; second++)
        for (int third = second + 1; third <= 12; third++) {
            const sbp_candidate candidate = {
                .strategy = sbp_strategy_find("data"),
                .zero = 0,
                .pipeline = {
                    .stages = 3, .interleave = 1, .first_block = (const int[]){0, second, third}}};
            sbp_fitted cut;
            assert_ok(sbp_fit_in_memory(&cut, space, &candidate, (sbp_fitting){0}, &test_error));
            best = sbp_min(best, sbp_schedule_step_ns(&cut.schedule));
            if (second == 4 && third == 8)
                even = sbp_schedule_step_ns(&cut.schedule);
        }
    assert_in_range(sbp_schedule_step_ns(&plan->schedule), best, best * 101 / 100);
    assert_true(even > best * 11 / 10);
    sbp_arena_free(arena);
    sbp_plan_free(plan);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_pass_is_taken_once_and_forward_first),
        cmocka_unit_test(equal_chunks_give_the_published_bubble_and_memory),
        cmocka_unit_test(uneven_chunks_take_between_a_stages_work_and_the_slowest_pace),
        cmocka_unit_test(a_split_backward_gives_the_published_bubble),
        cmocka_unit_test(every_phase_is_run_in_order_and_no_stage_waits_for_ever),
        cmocka_unit_test(the_chosen_cuts_are_as_good_as_any),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
