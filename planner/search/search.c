/* Chooses the plan. The survey's best guesses are solved in full: first under the request's own
 * strategy, and then under each hand strategy, for comparison. Under auto those may win too, and
 * for Megatron-LM only they do. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "planner/frameworks/target.h"
#include "planner/search/search.h"

enum {
    /* What auto may spend. A mesh costs 1, 2 or 8, by its axes. */
    AUTO_BUDGET = 12,
    /* Of one hand strategy: the guesses that are solved as they are, and with ZeRO left open. */
    MOST_BY_HAND = 8,
    MOST_REOPENED = 2,
    MOST_DOUBTFUL = 6, /* guesses that may not fit, and did not */
    MOST_SMALLEST = 3, /* that are solved where nothing else fits */
    MOST_RUNNERS_UP = 3,
    MOST_OPS = 3000 /* that get all of those solves */
};

#define FAR_BEHIND 1.5 /* a plan that is this much slower is no runner-up */

static sbp_status find_site(sbp_site **out, sbp_chooser *c, const sbp_parallel *frame,
                            sbp_error *err)
{
    for (int i = 0; i < c->sites.count; i++)
        if (sbp_parallel_equal(&(*out = c->sites.at[i])->frame, frame))
            return SBP_OK;
    sbp_site *s = *out = SBP_NEW(c->plan->arena, sbp_site, 1);
    *s = (sbp_site){.frame = *frame, .arena = sbp_arena_child(c->plan->arena)};
    SBP_TRY(sbp_request_in(&s->request, s->arena, &c->asked, c->scope, frame, err));
    SBP_TRY(sbp_space_new(&s->space, s->arena, &s->request, err));
    *SBP_PUSH(c->plan->arena, c->sites) = s;
    return SBP_OK;
}

bool sbp_chooser_fits(const sbp_chooser *c, sbp_step_cost price)
{
    return price.step_ns && price.peak_bytes <= c->room_bytes;
}

/* A price of 0 is no plan. */
static bool beats(const sbp_chooser *c, sbp_step_cost a, sbp_step_cost b)
{
    return a.step_ns && (!b.step_ns || sbp_step_cost_beats(a, b, c->room_bytes));
}

static bool is_hopeful(const sbp_chooser *c, const sbp_guess *guess, sbp_step_cost best,
                       double doubt)
{
    return !sbp_chooser_fits(c, best) ||
           (guess->fits && (double)guess->price.step_ns <= (double)best.step_ns * doubt);
}

/* Where a hand plan all but meets the bound of auto's problem, that problem and its bound stay. */
static void adopt(sbp_chooser *c, const sbp_site *s, const sbp_approach *approach,
                  sbp_candidate *own)
{
    sbp_plan *plan = c->plan;
    int64_t bound = c->best.found.lower_bound_ns;
    bool inherits =
        c->site == s && plan->winner == SBP_STRATEGY_AUTO && s->frame.stages == 1 &&
        !c->best.is_squeezed && !own->is_squeezed && approach->strategy != SBP_STRATEGY_AUTO &&
        memcmp(&own->exposure, &c->best.exposure, sizeof own->exposure) == 0 &&
        own->found.objective_ns >= bound && own->found.objective_ns <= bound + bound / 1000;
    if (inherits) {
        own->found.problem = c->best.found.problem;
        own->found.lower_bound_ns = bound;
    } else {
        sbp_arena_free(c->best.arena);
        plan->winner = approach->strategy;
    }
    c->site = s;
    c->best = *own;
    plan->approach = *approach;
}

/* Data parallelism with ZeRO 3 is FSDP. */
static sbp_strategy kind_of(const sbp_entrant *e)
{
    return e->strategy == SBP_STRATEGY_FSDP ? SBP_STRATEGY_DATA : e->strategy;
}

static int zero_of(const sbp_entrant *e)
{
    return e->strategy == SBP_STRATEGY_FSDP ? 3 : e->zero;
}

const sbp_entrant *sbp_chooser_find_tried(const sbp_chooser *c, const sbp_entrant *wanted)
{
    for (const sbp_entrant *e = c->tried.at; e < SBP_END(c->tried); e++)
        if (sbp_parallel_equal(&e->frame, &wanted->frame) && e->interleave == wanted->interleave &&
            kind_of(e) == kind_of(wanted) && zero_of(e) == zero_of(wanted))
            return e;
    return NULL;
}

static sbp_entrant entrant_of(const sbp_guess *guess)
{
    const sbp_approach *a = &guess->approach;
    return (sbp_entrant){.frame = guess->frame,
                         .interleave = a->pipeline.interleave,
                         .strategy = a->strategy,
                         .zero = a->zero,
                         .approach = *a};
}

static void record(const sbp_chooser *c, sbp_heat *h, const sbp_entrant *entrant)
{
    h->solves++;
    h->misses += !sbp_chooser_fits(c, entrant->price);
    h->best = beats(c, entrant->price, h->best.price) ? *entrant : h->best;
}

void sbp_chooser_solve(sbp_chooser *c, sbp_heat *h, const sbp_guess *guess)
{
    sbp_entrant entrant = entrant_of(guess);
    bool may_win = sbp_strategy_may_win(entrant.strategy, &c->asked);
    sbp_candidate own;
    sbp_error err = {0};
    sbp_site *s = NULL;
    const sbp_entrant *known = sbp_chooser_find_tried(c, &entrant);
    if (known && known->price.step_ns) {
        entrant.price = known->price;
        record(c, h, &entrant);
        return;
    }
    sbp_scope_tell(c->scope, "solving %s: %s", sbp_strategy_name(entrant.strategy),
                   sbp_parallel_text(&entrant.frame, entrant.interleave).text);
    if (find_site(&s, c, &guess->frame, &err) == SBP_OK &&
        sbp_fit(&own, s->space, &guess->approach, c->room_bytes, &err) == SBP_OK) {
        entrant.price = sbp_step_cost_of(&own.schedule);

        if (may_win && beats(c, entrant.price, sbp_step_cost_of(&c->best.schedule)))
            adopt(c, s, &guess->approach, &own);
        else
            sbp_arena_free(own.arena);
    } else if (err.status == SBP_ERR_NOMEM) {
        c->ran_out = true;
    } else if (!h->refusal.status) {
        h->refusal = err;
        c->plan->space = c->tried.count ? c->plan->space : s->space; /* it has the obstacle */
    }
    record(c, h, &entrant);
    *SBP_PUSH(c->plan->arena, c->tried) = entrant;
}

static bool is_worth_trying(const sbp_heat *h, const sbp_guess *guess)
{
    return guess->fits && (guess->is_sure || h->misses < MOST_DOUBTFUL);
}

static bool is_new(const sbp_chooser *c, const sbp_guess *guess)
{
    sbp_entrant entrant = entrant_of(guess);
    return !sbp_chooser_find_tried(c, &entrant);
}

/* Axes of one device serve only to place a hand strategy's roles. */
static sbp_mesh mesh_for_auto(const sbp_chooser *c, const sbp_mesh *mesh)
{
    sbp_mesh kept = {0};
    for (int a = 0; a < mesh->axes; a++)
        if (mesh->size[a] > 1)
            kept.size[kept.axes++] = mesh->size[a];
    return !c->scope->mesh ? c->asked.mesh : kept.axes ? kept : (sbp_mesh){1, {1}};
}

/* The best guesses lie close together, so a larger graph makes do with fewer, down to a third. */
int sbp_chooser_afford(const sbp_chooser *c, int solves)
{
    return (int)sbp_max((solves + 2) / 3,
                        (int64_t)solves * MOST_OPS / sbp_max(MOST_OPS, c->asked.graph->ops.count));
}

sbp_guess sbp_chooser_for_auto(const sbp_chooser *c, sbp_guess guess)
{
    guess.frame.mesh = mesh_for_auto(c, &guess.frame.mesh);
    guess.approach.strategy = c->asked.strategy;
    guess.approach.zero = c->asked.zero;
    return guess;
}

/* Until some plan fits, it may spend its budget twice over. */
static void run_auto(sbp_chooser *c, sbp_heat *h)
{
    for (int g = 0, spent = 0; g < c->survey.guesses.count; g++) {
        sbp_guess guess = sbp_chooser_for_auto(c, c->survey.guesses.at[g]);
        int cost = guess.frame.mesh.axes < 3 ? guess.frame.mesh.axes : 8;
        int budget =
            sbp_chooser_afford(c, AUTO_BUDGET) * (sbp_chooser_fits(c, h->best.price) ? 1 : 2);
        if (!is_hopeful(c, &guess, h->best.price, SBP_AUTO_DOUBT) ||
            (spent && c->asked.strategy == SBP_STRATEGY_RANDOM))
            return;
        if (!is_worth_trying(h, &guess) || !is_new(c, &guess) || (spent && spent + cost > budget))
            continue;
        sbp_chooser_solve(c, h, &guess);
        spent += cost;
    }
}

/* Without a hand strategy that splits weights, no guess shows what auto can do on all devices at
 * once, and any pipeline looks better. */
static void run_unpiped(sbp_chooser *c, sbp_heat *h)
{
    if (c->asked.strategy != SBP_STRATEGY_AUTO || c->asked.stages > 1 ||
        sbp_strategy_check(SBP_STRATEGY_MEGATRON, c->asked.graph, NULL) == SBP_OK)
        return;
    for (const sbp_entrant *e = c->tried.at; e < SBP_END(c->tried); e++)
        if (e->frame.stages == 1)
            return;
    if (h->solves)
        sbp_chooser_solve(c, h,
                          &(sbp_guess){.frame = sbp_parallel_of(&c->asked),
                                       .approach = sbp_approach_of(c->plan->arena, &c->asked)});
}

/* ZeRO is left to the solver. */
static void reopen(sbp_chooser *c, sbp_heat *h, sbp_guess guess)
{
    guess.approach.zero = guess.approach.strategy == SBP_STRATEGY_FSDP ? 3 : c->asked.zero;
    if (!c->asked.target.is_megatron && is_new(c, &guess))
        sbp_chooser_solve(c, h, &guess);
}

/* A strategy that is far from winning gets one plan that fits, for the comparison. */
static void run_by_hand(sbp_chooser *c, sbp_heat *h, sbp_strategy strategy)
{
    for (int g = 0, solved = 0;
         g < c->survey.guesses.count && solved < sbp_chooser_afford(c, MOST_BY_HAND); g++) {
        const sbp_guess *guess = &c->survey.guesses.at[g];
        if (guess->approach.strategy != strategy || !is_worth_trying(h, guess))
            continue;
        bool may_win = sbp_strategy_may_win(strategy, &c->asked) &&
                       is_hopeful(c, guess, sbp_step_cost_of(&c->best.schedule), SBP_HAND_DOUBT);
        if (!may_win && sbp_chooser_fits(c, h->best.price))
            return;
        int misses = h->misses;
        sbp_chooser_solve(c, h, guess);
        bool is_miss = h->misses > misses && !guess->is_sure;
        if ((may_win || !c->scope->mesh) && solved < MOST_REOPENED && !is_miss)
            reopen(c, h, *guess);
        solved += !is_miss;
    }
}

static void run_smallest(sbp_chooser *c, sbp_heat *h, sbp_strategy strategy)
{
    bool by_hand = sbp_strategy_is_by_hand(strategy);
    for (int i = 0; i < MOST_SMALLEST && !sbp_chooser_fits(c, h->best.price); i++) {
        sbp_guess smallest = {.least_bytes = INT64_MAX};
        for (int g = 0; g < c->survey.guesses.count; g++) {
            sbp_guess guess = c->survey.guesses.at[g];
            if (by_hand && guess.approach.strategy != strategy)
                continue;
            guess = by_hand ? guess : sbp_chooser_for_auto(c, guess);
            if (guess.least_bytes < smallest.least_bytes && (is_new(c, &guess) || !h->solves))
                smallest = guess;
        }
        if (smallest.least_bytes == INT64_MAX)
            return;
        sbp_chooser_solve(c, h, &smallest);
        if (by_hand && i == 0)
            reopen(c, h, smallest);
    }
}

/* Without a guess, the request's own frame gives the plan, or the reason why there is none. */
static sbp_heat run_heat(sbp_chooser *c, sbp_strategy strategy)
{
    sbp_heat h = {.best.strategy = strategy};
    if (sbp_strategy_is_by_hand(strategy)) {
        run_by_hand(c, &h, strategy);
    } else {
        run_auto(c, &h);
        run_unpiped(c, &h);
    }
    run_smallest(c, &h, strategy);
    if (!h.solves && sbp_target_refuse(&c->asked, strategy, c->scope->mesh, &h.refusal) == SBP_OK) {
        sbp_guess own = {.frame = sbp_parallel_of(&c->asked),
                         .approach = sbp_approach_of(c->plan->arena, &c->asked)};
        own.approach.strategy = strategy;
        sbp_chooser_solve(c, &h, &own);
    }
    return h;
}

static void add_rival(const sbp_chooser *c, const sbp_heat *h)
{
    sbp_plan *plan = c->plan;
    const sbp_entrant *best = &h->best;
    sbp_rival *rival = SBP_PUSH(plan->arena, plan->rivals);
    *rival = (sbp_rival){.name = sbp_strategy_name(best->strategy), .price = best->price};
    if (!best->price.step_ns)
        rival->refusal = sbp_print(plan->arena, "%s", h->refusal.message);
    else if (c->scope->mesh || c->scope->accumulation)
        rival->about =
            sbp_print(plan->arena, "%s", sbp_parallel_text(&best->frame, best->interleave).text);
}

static bool is_listed(const sbp_chooser *c, const sbp_entrant *entrant)
{
    const sbp_plan *plan = c->plan;
    sbp_parallel own = entrant->frame;
    own.mesh = mesh_for_auto(c, &own.mesh);
    for (int i = -1; i < plan->runners_up.count; i++) {
        sbp_parallel other = i < 0 ? c->site->frame : plan->runners_up.at[i].frame;
        other.mesh = mesh_for_auto(c, &other.mesh);
        if (sbp_parallel_equal(&own, &other))
            return true;
    }
    return false;
}

/* Whether the frame had a faster plan, without the headroom. */
static bool was_given_up(const sbp_chooser *c, const sbp_parallel *frame)
{
    for (const sbp_entrant *e = c->tried.at; e < SBP_END(c->tried); e++)
        if (sbp_parallel_equal(&e->frame, frame) && sbp_chooser_fits(c, e->price) &&
            sbp_strategy_may_win(e->strategy, &c->asked) &&
            e->price.step_ns < sbp_schedule_step_ns(&c->best.schedule))
            return true;
    return false;
}

/* The best plan in each of the next best frames. */
static void list_runners_up(const sbp_chooser *c)
{
    sbp_plan *plan = c->plan;
    while (plan->runners_up.count < MOST_RUNNERS_UP) {
        const sbp_entrant *next = NULL;
        for (const sbp_entrant *e = c->tried.at; e < SBP_END(c->tried); e++)
            if (sbp_chooser_fits(c, e->price) && sbp_strategy_may_win(e->strategy, &c->asked) &&
                !was_given_up(c, &e->frame) && !is_listed(c, e) &&
                (!next || beats(c, e->price, next->price)))
                next = e;
        if (!next || (double)next->price.step_ns >
                         FAR_BEHIND * (double)sbp_schedule_step_ns(&c->best.schedule))
            return;
        *SBP_PUSH(plan->arena, plan->runners_up) = *next;
    }
}

static void finish(const sbp_chooser *c)
{
    sbp_plan *plan = c->plan;
    plan->request = c->site->request;
    plan->space = c->site->space;
    plan->found = c->best.found;
    plan->schedule = c->best.schedule;
    plan->is_squeezed = c->best.is_squeezed;
    if (c->scope->mesh || c->scope->accumulation)
        plan->search = (sbp_search_record){.of_meshes = c->scope->mesh,
                                           .drafts = c->survey.drafts,
                                           .bounded = c->survey.bounded,
                                           .solved = c->tried.count + c->solved_again};
    plan->bound_ns = sbp_survey_bound_ns(plan->arena, &plan->request);
    if (c->survey.drafts)
        plan->bound_ns = sbp_min(plan->bound_ns, c->survey.bound_ns);
    list_runners_up(c);
    for (int i = 0; i < c->sites.count; i++)
        if (c->sites.at[i] != c->site)
            sbp_arena_free(c->sites.at[i]->arena);
}

/* Why there is no way at all to use the cluster. */
static sbp_status refuse_frames(const sbp_request *request, bool is_mesh_open, sbp_error *err)
{
    sbp_strategy strategy =
        sbp_strategy_is_by_hand(request->strategy) ? request->strategy : SBP_STRATEGY_MEGATRON;
    SBP_TRY(sbp_error_at("parallel.target", sbp_target_refuse(request, strategy, is_mesh_open, err),
                         err));
    return SBP_BAD_INPUT(
        err,
        "parallel.interleave: %d chunks a stage need 2 to %d stages, for the %d layers, and "
        "their number must divide both the %d devices and the micro-batches of the %" PRId64
        " samples; none does, so use --set parallel.interleave=auto",
        request->interleave, (int)sbp_max(2, (request->graph->layers + 1) / request->interleave),
        request->graph->layers, sbp_cluster_devices(&request->cluster),
        sbp_graph_samples(request->graph) * request->accumulation);
}

sbp_status sbp_plan_choose(sbp_plan *plan, const sbp_scope *scope, bool compares, sbp_error *err)
{
    static const sbp_strategy rivals[] = {SBP_STRATEGY_DATA, SBP_STRATEGY_MEGATRON,
                                          SBP_STRATEGY_FSDP, SBP_STRATEGY_SEQUENCE};
    plan->room_bytes = sbp_cluster_usable_bytes(&plan->request.cluster);
    sbp_chooser c = {
        .plan = plan, .asked = plan->request, .scope = scope, .room_bytes = plan->room_bytes};
    sbp_heat heats[SBP_COUNT(rivals)];
    int compared = 0;
    sbp_site *first = NULL;
    sbp_parallel frame = sbp_parallel_of(&c.asked);
    SBP_TRY(find_site(&first, &c, &frame, err));
    SBP_TRY(sbp_plan_adopt_space(plan, first->space, err));
    if (scope->mesh || scope->accumulation || frame.stages > 1 || c.asked.target.is_megatron ||
        (c.asked.zero == SBP_AUTO && (compares || c.asked.strategy != SBP_STRATEGY_RANDOM))) {
        SBP_TRY(sbp_survey_of(&c.survey, plan->arena, &c.asked, scope, err));
        if (!c.survey.drafts)
            return refuse_frames(&c.asked, scope->mesh, err);
    }
    bool is_among_rivals = c.asked.target.is_megatron && c.asked.strategy == SBP_STRATEGY_AUTO;
    sbp_heat own = {0};
    if (is_among_rivals)
        run_by_hand(&c, &own, SBP_STRATEGY_CONTEXT);
    else
        own = run_heat(&c, c.asked.strategy);
    compares = is_among_rivals || (compares && own.best.price.step_ns);
    for (int r = 0; r < SBP_COUNT(rivals) && compares; r++) {
        if (sbp_strategy_check(rivals[r], c.asked.graph, NULL) != SBP_OK)
            continue;
        sbp_heat rival = rivals[r] == c.asked.strategy ? own : run_heat(&c, rivals[r]);
        heats[compared++] = rival;
        own.refusal = own.refusal.status ? own.refusal : rival.refusal;
    }
    sbp_chooser_make_room(&c, heats, compared);
    for (int r = 0; r < compared; r++)
        add_rival(&c, &heats[r]);
    if (c.ran_out)
        return SBP_OUT_OF_MEMORY(err);
    if (!c.site)
        return SBP_FAIL(err, own.refusal.status, "%s", own.refusal.message);
    finish(&c);
    return SBP_OK;
}
