/* Chooses the plan. The survey's best guesses are solved in full: first under the request's own
 * strategy, and then under each hand strategy, for comparison. Under auto those may win too, and
 * for Megatron-LM only they do. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "planner/plan.h"
#include "planner/target.h"

enum {
    /* What auto may spend. A mesh costs 1, 2 or 8, by its axes. */
    AUTO_BUDGET = 12,
    /* Of one hand strategy: the guesses that are solved as they are, and with ZeRO left open. */
    MOST_BY_HAND = 8,
    MOST_REOPENED = 2,
    MOST_DOUBTFUL = 6, /* guesses that may not fit, and did not */
    MOST_SMALLEST = 3, /* that are solved where nothing else fits */
    MOST_LOOSENED = 2, /* of the fastest plans, which are solved again to leave headroom */
    MOST_RUNNERS_UP = 3,
    MOST_OPS = 3000 /* that get all of those solves */
};

/* How much too high a guess may be: for its own strategy, and for auto, which may improve on it. */
#define HAND_DOUBT 1.01
#define AUTO_DOUBT 1.05
#define NEARLY_EQUAL 1.01 /* what headroom may cost */
#define FAR_BEHIND 1.5    /* a plan that is this much slower is no runner-up */

/* A frame that has been prepared for solving. */
typedef struct {
    sbp_frame frame;
    sbp_arena *arena;
    sbp_request request;
    sbp_space *space;
} site;

typedef struct {
    sbp_plan *plan;
    sbp_request asked;
    const sbp_scope *scope;
    sbp_survey survey;
    SBP_LIST(site *) sites;
    SBP_LIST(sbp_entrant) tried; /* with a price of 0 if there was no plan */
    const site *site;            /* of the best plan, */
    sbp_candidate best;          /* which has no arena until there is one */
    int64_t room_bytes;          /* that a plan may take */
    int solved_again;            /* for headroom */
    bool ran_out;                /* of memory, in some solve */
} chooser;

static sbp_status find_site(site **out, chooser *c, const sbp_frame *frame, sbp_error *err)
{
    for (int i = 0; i < c->sites.count; i++)
        if (sbp_frame_equal(&(*out = c->sites.at[i])->frame, frame))
            return SBP_OK;
    site *s = *out = SBP_NEW(c->plan->arena, site, 1);
    *s = (site){*frame, .arena = sbp_arena_child(c->plan->arena)};
    SBP_TRY(sbp_request_in(&s->request, s->arena, &c->asked, c->scope, frame, err));
    SBP_TRY(sbp_space_new(&s->space, s->arena, &s->request, err));
    *SBP_PUSH(c->plan->arena, c->sites) = s;
    return SBP_OK;
}

static bool fits(const chooser *c, sbp_price price)
{
    return price.step_ns && price.peak_bytes <= c->room_bytes;
}

/* A price of 0 is no plan. */
static bool beats(const chooser *c, sbp_price a, sbp_price b)
{
    return a.step_ns && (!b.step_ns || sbp_price_beats(a, b, c->room_bytes));
}

static bool is_hopeful(const chooser *c, const sbp_guess *guess, sbp_price best, double doubt)
{
    return !fits(c, best) ||
           (guess->fits && (double)guess->price.step_ns <= (double)best.step_ns * doubt);
}

/* Where a hand plan all but meets the bound of auto's problem, that problem and its bound stay. */
static void adopt(chooser *c, const site *s, const sbp_approach *approach, sbp_candidate *own)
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

static const sbp_entrant *find_tried(const chooser *c, const sbp_entrant *wanted)
{
    for (const sbp_entrant *e = c->tried.at; e < SBP_END(c->tried); e++)
        if (sbp_frame_equal(&e->frame, &wanted->frame) && e->interleave == wanted->interleave &&
            kind_of(e) == kind_of(wanted) && zero_of(e) == zero_of(wanted))
            return e;
    return NULL;
}

static sbp_entrant entrant_of(const sbp_guess *guess)
{
    const sbp_approach *a = &guess->approach;
    return (sbp_entrant){guess->frame, a->pipeline.interleave, a->strategy, .zero = a->zero,
                         .approach = *a};
}

/* The solves of one strategy. */
typedef struct {
    sbp_entrant best;
    sbp_error refusal;  /* the first */
    int solves, misses; /* which gave no plan that fits */
} heat;

static void record(const chooser *c, heat *h, const sbp_entrant *entrant)
{
    h->solves++;
    h->misses += !fits(c, entrant->price);
    h->best = beats(c, entrant->price, h->best.price) ? *entrant : h->best;
}

static void solve(chooser *c, heat *h, const sbp_guess *guess)
{
    sbp_entrant entrant = entrant_of(guess);
    bool may_win = sbp_strategy_may_win(entrant.strategy, &c->asked);
    sbp_candidate own;
    sbp_error err = {0};
    site *s = NULL;
    const sbp_entrant *known = find_tried(c, &entrant);
    if (known && known->price.step_ns) {
        entrant.price = known->price;
        record(c, h, &entrant);
        return;
    }
    sbp_scope_tell(c->scope, "solving %s: %s", sbp_strategy_name(entrant.strategy),
                   sbp_frame_text(&entrant.frame, entrant.interleave).text);
    if (find_site(&s, c, &guess->frame, &err) == SBP_OK &&
        sbp_fit(&own, s->space, &guess->approach, c->room_bytes, &err) == SBP_OK) {
        entrant.price = sbp_price_of(&own.schedule);

        if (may_win && beats(c, entrant.price, sbp_price_of(&c->best.schedule)))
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

static bool is_worth_trying(const heat *h, const sbp_guess *guess)
{
    return guess->fits && (guess->is_sure || h->misses < MOST_DOUBTFUL);
}

static bool is_new(const chooser *c, const sbp_guess *guess)
{
    sbp_entrant entrant = entrant_of(guess);
    return !find_tried(c, &entrant);
}

/* Axes of one device serve only to place a hand strategy's roles. */
static sbp_mesh mesh_for_auto(const chooser *c, const sbp_mesh *mesh)
{
    sbp_mesh kept = {0};
    for (int a = 0; a < mesh->axes; a++)
        if (mesh->size[a] > 1)
            kept.size[kept.axes++] = mesh->size[a];
    return !c->scope->mesh ? c->asked.mesh : kept.axes ? kept : (sbp_mesh){1, {1}};
}

/* The best guesses lie close together, so a larger graph makes do with fewer, down to a third. */
static int afford(const chooser *c, int solves)
{
    return (int)sbp_max((solves + 2) / 3,
                        (int64_t)solves * MOST_OPS / sbp_max(MOST_OPS, c->asked.graph->ops.count));
}

static sbp_guess for_auto(const chooser *c, sbp_guess guess)
{
    guess.frame.mesh = mesh_for_auto(c, &guess.frame.mesh);
    guess.approach.strategy = c->asked.strategy;
    guess.approach.zero = c->asked.zero;
    return guess;
}

/* Until some plan fits, it may spend its budget twice over. */
static void run_auto(chooser *c, heat *h)
{
    for (int g = 0, spent = 0; g < c->survey.guesses.count; g++) {
        sbp_guess guess = for_auto(c, c->survey.guesses.at[g]);
        int cost = guess.frame.mesh.axes < 3 ? guess.frame.mesh.axes : 8;
        int budget = afford(c, AUTO_BUDGET) * (fits(c, h->best.price) ? 1 : 2);
        if (!is_hopeful(c, &guess, h->best.price, AUTO_DOUBT) ||
            (spent && c->asked.strategy == SBP_STRATEGY_RANDOM))
            return;
        if (!is_worth_trying(h, &guess) || !is_new(c, &guess) || (spent && spent + cost > budget))
            continue;
        solve(c, h, &guess);
        spent += cost;
    }
}

/* ZeRO is left to the solver. */
static void reopen(chooser *c, heat *h, sbp_guess guess)
{
    guess.approach.zero = guess.approach.strategy == SBP_STRATEGY_FSDP ? 3 : c->asked.zero;
    if (!c->asked.target.is_megatron && is_new(c, &guess))
        solve(c, h, &guess);
}

/* A strategy that is far from winning gets one plan that fits, for the comparison. */
static void run_by_hand(chooser *c, heat *h, sbp_strategy strategy)
{
    for (int g = 0, solved = 0; g < c->survey.guesses.count && solved < afford(c, MOST_BY_HAND);
         g++) {
        const sbp_guess *guess = &c->survey.guesses.at[g];
        if (guess->approach.strategy != strategy || !is_worth_trying(h, guess))
            continue;
        bool may_win = sbp_strategy_may_win(strategy, &c->asked) &&
                       is_hopeful(c, guess, sbp_price_of(&c->best.schedule), HAND_DOUBT);
        if (!may_win && fits(c, h->best.price))
            return;
        int misses = h->misses;
        solve(c, h, guess);
        bool is_miss = h->misses > misses && !guess->is_sure;
        if ((may_win || !c->scope->mesh) && solved < MOST_REOPENED && !is_miss)
            reopen(c, h, *guess);
        solved += !is_miss;
    }
}

static void run_smallest(chooser *c, heat *h, sbp_strategy strategy)
{
    bool by_hand = sbp_strategy_is_by_hand(strategy);
    for (int i = 0; i < MOST_SMALLEST && !fits(c, h->best.price); i++) {
        sbp_guess smallest = {.least_bytes = INT64_MAX};
        for (int g = 0; g < c->survey.guesses.count; g++) {
            sbp_guess guess = c->survey.guesses.at[g];
            if (by_hand && guess.approach.strategy != strategy)
                continue;
            guess = by_hand ? guess : for_auto(c, guess);
            if (guess.least_bytes < smallest.least_bytes && (is_new(c, &guess) || !h->solves))
                smallest = guess;
        }
        if (smallest.least_bytes == INT64_MAX)
            return;
        solve(c, h, &smallest);
        if (by_hand && i == 0)
            reopen(c, h, smallest);
    }
}

/* Without a guess, the request's own frame gives the plan, or the reason why there is none. */
static heat run_heat(chooser *c, sbp_strategy strategy)
{
    heat h = {.best.strategy = strategy};
    if (sbp_strategy_is_by_hand(strategy))
        run_by_hand(c, &h, strategy);
    else
        run_auto(c, &h);
    run_smallest(c, &h, strategy);
    if (!h.solves && sbp_target_refuse(&c->asked, strategy, c->scope->mesh, &h.refusal) == SBP_OK) {
        sbp_guess own = {sbp_frame_of(&c->asked),
                         .approach = sbp_approach_of(c->plan->arena, &c->asked)};
        own.approach.strategy = strategy;
        solve(c, &h, &own);
    }
    return h;
}

/* The fastest plan of `earlier` that may win, is no slower than `slowest_ns` and has not been
 * solved again; with `is_roomy`, of those that fit as they are. */
static const sbp_entrant *next_to_loosen(const chooser *c, const chooser *earlier,
                                         double slowest_ns, bool is_roomy)
{
    const sbp_entrant *next = NULL;
    for (const sbp_entrant *e = earlier->tried.at; e < SBP_END(earlier->tried); e++)
        if (fits(is_roomy ? c : earlier, e->price) && (double)e->price.step_ns <= slowest_ns &&
            sbp_strategy_may_win(e->strategy, &c->asked) && !find_tried(c, e) &&
            (!next || e->price.step_ns < next->price.step_ns))
            next = e;
    return next;
}

static void solve_again(chooser *c, heat *h, const sbp_entrant *entrant)
{
    if (entrant)
        solve(c, h, &(sbp_guess){.frame = entrant->frame, .approach = entrant->approach});
}

/* Less memory makes no plan faster, so only those near the best are solved again, with the best
 * guess that has the room already. */
static void loosen(chooser *roomy, const chooser *c, double slowest_ns)
{
    heat h = {0};
    for (int i = 0; i < afford(c, MOST_LOOSENED); i++)
        solve_again(roomy, &h, next_to_loosen(roomy, c, slowest_ns, false));
    solve_again(roomy, &h, next_to_loosen(roomy, c, slowest_ns, true));
    bool is_open = c->asked.strategy == SBP_STRATEGY_AUTO && !c->asked.target.is_megatron;
    for (const sbp_guess *g = c->survey.guesses.at; g < SBP_END(c->survey.guesses); g++) {
        const sbp_guess guess = is_open ? for_auto(c, *g) : *g;
        if (fits(roomy, g->price) && sbp_strategy_may_win(guess.approach.strategy, &c->asked) &&
            (double)g->price.step_ns <= slowest_ns * HAND_DOUBT) {
            solve(roomy, &h, &guess);
            return;
        }
    }
}

/* A hand strategy that filled the memory is compared with the same headroom, if it can leave that.
 */
static void loosen_rivals(chooser *roomy, heat *rivals, int count)
{
    for (heat *rival = rivals; rival < rivals + count; rival++) {
        heat again = {0};
        if (!rival->best.price.step_ns || fits(roomy, rival->best.price) ||
            rival->best.price.step_ns >= sbp_schedule_step_ns(&roomy->best.schedule))
            continue;
        solve_again(roomy, &again, &rival->best);
        if (fits(roomy, again.best.price))
            rival->best = again.best;
    }
}

/* Predictions of memory are a little off, and running out ends a job. So of nearly equal plans it
 * takes one that leaves the headroom free, or else half of that. */
static void make_room(chooser *c, heat *rivals, int count)
{
    sbp_plan *plan = c->plan;
    const sbp_price fastest = sbp_price_of(&c->best.schedule);
    const sbp_strategy winner = plan->winner;
    const sbp_approach approach = plan->approach;
    double slowest_ns = (double)fastest.step_ns * NEARLY_EQUAL;
    bool is_near = fits(c, fastest) && c->asked.strategy != SBP_STRATEGY_RANDOM;
    for (int part = 1; part <= 2 && is_near; part++) {
        chooser roomy = {.plan = plan,
                         .asked = c->asked,
                         .scope = c->scope,
                         .sites = c->sites,
                         .room_bytes =
                             (int64_t)((double)c->room_bytes * (1 - c->asked.headroom / part))};
        if (c->asked.headroom == 0 || fits(&roomy, fastest))
            break;
        loosen(&roomy, c, slowest_ns);
        const sbp_price found = sbp_price_of(&roomy.best.schedule);
        bool is_taken = fits(&roomy, found) && (double)found.step_ns <= slowest_ns;
        if (is_taken)
            loosen_rivals(&roomy, rivals, count);
        c->sites = roomy.sites;
        c->ran_out |= roomy.ran_out;
        c->solved_again += roomy.tried.count;
        if (is_taken) {
            sbp_arena_free(c->best.arena);
            c->best = roomy.best;
            c->site = roomy.site;
            plan->room_bytes = roomy.room_bytes;
            plan->fastest = fastest;
            return;
        }
        /* Time rises about evenly as memory falls, which tells what half would cost. */
        double halfway_bytes = (double)(c->room_bytes + roomy.room_bytes) / 2;
        double share = ((double)fastest.peak_bytes - halfway_bytes) /
                       (double)(fastest.peak_bytes - roomy.room_bytes);
        is_near = !fits(&roomy, found) ||
                  (double)fastest.step_ns + share * (double)(found.step_ns - fastest.step_ns) <=
                      slowest_ns;
        sbp_arena_free(roomy.best.arena);
    }
    plan->winner = winner;
    plan->approach = approach;
}

static void add_rival(const chooser *c, const heat *h)
{
    sbp_plan *plan = c->plan;
    const sbp_entrant *best = &h->best;
    sbp_rival *rival = SBP_PUSH(plan->arena, plan->rivals);
    *rival = (sbp_rival){sbp_strategy_name(best->strategy), .price = best->price};
    if (!best->price.step_ns)
        rival->refusal = sbp_print(plan->arena, "%s", h->refusal.message);
    else if (c->scope->mesh || c->scope->accumulation)
        rival->about =
            sbp_print(plan->arena, "%s", sbp_frame_text(&best->frame, best->interleave).text);
}

static bool is_listed(const chooser *c, const sbp_entrant *entrant)
{
    const sbp_plan *plan = c->plan;
    sbp_frame own = entrant->frame;
    own.mesh = mesh_for_auto(c, &own.mesh);
    for (int i = -1; i < plan->runners_up.count; i++) {
        sbp_frame other = i < 0 ? c->site->frame : plan->runners_up.at[i].frame;
        other.mesh = mesh_for_auto(c, &other.mesh);
        if (sbp_frame_equal(&own, &other))
            return true;
    }
    return false;
}

/* The best plan in each of the next best frames. */
static void list_runners_up(const chooser *c)
{
    sbp_plan *plan = c->plan;
    while (plan->runners_up.count < MOST_RUNNERS_UP) {
        const sbp_entrant *next = NULL;
        for (const sbp_entrant *e = c->tried.at; e < SBP_END(c->tried); e++)
            if (fits(c, e->price) && sbp_strategy_may_win(e->strategy, &c->asked) &&
                e->price.step_ns >= sbp_schedule_step_ns(&c->best.schedule) && !is_listed(c, e) &&
                (!next || beats(c, e->price, next->price)))
                next = e;
        if (!next || (double)next->price.step_ns >
                         FAR_BEHIND * (double)sbp_schedule_step_ns(&c->best.schedule))
            return;
        *SBP_PUSH(plan->arena, plan->runners_up) = *next;
    }
}

static void finish(const chooser *c)
{
    sbp_plan *plan = c->plan;
    plan->request = c->site->request;
    plan->space = c->site->space;
    plan->found = c->best.found;
    plan->schedule = c->best.schedule;
    plan->is_squeezed = c->best.is_squeezed;
    if (c->scope->mesh || c->scope->accumulation)
        plan->search = (sbp_search_record){c->scope->mesh, c->survey.drafts, c->survey.bounded,
                                           c->tried.count + c->solved_again};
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
    chooser c = {plan, plan->request, .scope = scope, .room_bytes = plan->room_bytes};
    heat heats[SBP_COUNT(rivals)];
    int compared = 0;
    site *first = NULL;
    sbp_frame frame = sbp_frame_of(&c.asked);
    SBP_TRY(find_site(&first, &c, &frame, err));
    SBP_TRY(sbp_plan_adopt_space(plan, first->space, err));
    if (scope->mesh || scope->accumulation || frame.stages > 1 || c.asked.target.is_megatron ||
        (c.asked.zero == SBP_AUTO && (compares || c.asked.strategy != SBP_STRATEGY_RANDOM))) {
        SBP_TRY(sbp_survey_of(&c.survey, plan->arena, &c.asked, scope, err));
        if (!c.survey.drafts)
            return refuse_frames(&c.asked, scope->mesh, err);
    }
    bool is_among_rivals = c.asked.target.is_megatron && c.asked.strategy == SBP_STRATEGY_AUTO;
    heat own = {0};
    if (is_among_rivals)
        run_by_hand(&c, &own, SBP_STRATEGY_CONTEXT);
    else
        own = run_heat(&c, c.asked.strategy);
    compares = is_among_rivals || (compares && own.best.price.step_ns);
    for (int r = 0; r < SBP_COUNT(rivals) && compares; r++) {
        if (sbp_strategy_check(rivals[r], c.asked.graph, NULL) != SBP_OK)
            continue;
        heat rival = rivals[r] == c.asked.strategy ? own : run_heat(&c, rivals[r]);
        heats[compared++] = rival;
        own.refusal = own.refusal.status ? own.refusal : rival.refusal;
    }
    make_room(&c, heats, compared);
    for (int r = 0; r < compared; r++)
        add_rival(&c, &heats[r]);
    if (c.ran_out)
        return SBP_OUT_OF_MEMORY(err);
    if (!c.site)
        return SBP_FAIL(err, own.refusal.status, "%s", own.refusal.message);
    finish(&c);
    return SBP_OK;
}
