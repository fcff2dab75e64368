/* Branch and bound over the whole cluster. Only a bound drops a baseline. Estimates order the work:
 *   1. the screen bounds and estimates the baselines, and then the most promising parallel configs
 *      with their layouts open;
 *   2. the best estimates get rough plans;
 *   3. the best rough plans are polished;
 *   4. baselines are solved in the order of their bounds, while those hold the overall bound down.
 * Each step has a budget of work. What that leaves unsolved keeps its bound. */
#include <math.h>
#include <stdlib.h>

#include "planner/frameworks/framework.h"
#include "planner/search/state.h"

typedef double branch_key(const sbp_searching *s, const sbp_branch *branch); /* INFINITY: not now */

static bool is_quick(const sbp_request *request)
{
    return request->takes_any_fit || request->is_hasty;
}

static bool is_same_way(const sbp_candidate *a, const sbp_candidate *b)
{
    return a->strategy == b->strategy && sbp_parallel_equal(&a->parallel, &b->parallel) &&
           sbp_pipelines_are_alike(&a->pipeline, &b->pipeline);
}

/* Another of the same baseline and mesh has not fitted, and by as much as its estimate was off,
 * this one will not either. A quick search takes that of open layouts in as many stages, too. */
static bool is_like_a_miss(const sbp_searching *s, const sbp_candidate *own,
                           const sbp_branch *other)
{
    sbp_parallel same = own->parallel;
    if (is_quick(s->request) && !own->strategy->is_baseline &&
        own->strategy == other->estimate.strategy &&
        same.stages == other->estimate.parallel.stages &&
        other->solved.cost.peak_bytes > s->room_bytes)
        return true;
    same.accumulation = other->estimate.parallel.accumulation;
    return other->solved.cost.peak_bytes > s->room_bytes && sbp_candidate_is_rigid(own) &&
           own->strategy == other->estimate.strategy && own->zero == other->estimate.zero &&
           sbp_parallel_equal(&same, &other->estimate.parallel) &&
           (double)own->least_bytes * (double)other->solved.cost.peak_bytes /
                   (double)other->estimate.least_bytes >
               (double)s->room_bytes * SBP_MISS_MARGIN;
}

bool sbp_search_would_miss(const sbp_searching *s, const sbp_candidate *estimate)
{
    for (int b = 0; b < s->branches.count; b++) {
        const sbp_branch *other = s->branches.at[b];
        if (other->solved.cost.peak_bytes > s->room_bytes &&
            (sbp_candidates_are_twins(estimate, &other->estimate) ||
             is_like_a_miss(s, estimate, other)))
            return true;
    }
    return false;
}

static bool is_repeat(const sbp_searching *s, const sbp_branch *branch, bool is_to_polish)
{
    const sbp_candidate *own = &branch->estimate;
    int like = 0;
    for (int b = 0; b < s->branches.count; b++) {
        const sbp_branch *other = s->branches.at[b];
        if (!(is_to_polish ? other->is_polished : other->is_begun))
            continue;
        if (sbp_candidates_are_twins(own, &other->estimate) ||
            (!is_to_polish && is_like_a_miss(s, own, other)))
            return true;
        /* A second look may have brought a far better estimate. */
        bool is_ahead = !is_to_polish && (double)own->cost.step_ns * SBP_NEAR_BEST <=
                                             (double)other->estimate.cost.step_ns;
        like += is_same_way(own, &other->estimate) && !is_ahead &&
                (!own->strategy->is_baseline || (is_to_polish && !s->request->is_standard));
    }
    return like >= (is_to_polish ? 1 : SBP_MOST_OF_A_CONFIG);
}

static double rough_key(const sbp_searching *s, const sbp_branch *branch)
{
    const sbp_candidate *c = &branch->estimate;
    (void)s;
    if (branch->is_begun || branch->is_opened || !c->fits)
        return INFINITY;
    double ns = (double)c->cost.step_ns;
    double doubt_ns =
        fmax((ns - (double)c->bound_ns) / 2, (ns - (double)c->kernels_ns) * SBP_POLISHED_SHARE / 2);
    return (ns - fmin(doubt_ns, ns * SBP_MOST_POLISHED / 2)) / SBP_ESTIMATE_MARGIN;
}

/* Those on other meshes whose estimates are all but the same, and so most likely their plans. */
static int polished_likes(const sbp_searching *s, const sbp_candidate *own)
{
    int count = 0;
    for (int b = 0; b < s->branches.count; b++) {
        const sbp_candidate *other = &s->branches.at[b]->estimate;
        count += s->branches.at[b]->is_polished && other->parallel.stages == own->parallel.stages &&
                 other->parallel.accumulation == own->parallel.accumulation &&
                 llabs(other->cost.step_ns - own->cost.step_ns) <
                     own->cost.step_ns / SBP_SAME_ESTIMATE_ONE_IN;
    }
    return count;
}

static double polish_key(const sbp_searching *s, const sbp_branch *branch)
{
    const sbp_candidate *c = branch->is_opened ? &branch->estimate : &branch->solved;
    if (branch->is_polished || !(branch->is_opened || sbp_search_fits(s, c->cost)))
        return INFINITY;
    double ns = (double)c->cost.step_ns;
    double gain_ns =
        fmin(ns * SBP_MOST_POLISHED, (ns - (double)c->kernels_ns) * SBP_POLISHED_SHARE) /
        (1 + polished_likes(s, &branch->estimate));
    return ns - (s->request->is_standard && c->parallel.stages == 1 ? 0 : gain_ns) - 1;
}

static double bound_key(const sbp_searching *s, const sbp_branch *branch)
{
    (void)s;
    if (branch->is_begun || !branch->estimate.strategy->is_baseline)
        return INFINITY;
    return (double)branch->estimate.bound_ns * SBP_WANTED_GAP;
}

/* The least key that is below the best step. A repeat is passed over for good. */
static sbp_branch *next_by(sbp_searching *s, branch_key *key)
{
    for (;;) {
        sbp_branch *next = NULL;
        double least = sbp_search_best_ns(s);
        for (int b = 0; b < s->branches.count; b++) {
            sbp_branch *branch = s->branches.at[b];
            double own = branch->is_repeat[key == polish_key] ? INFINITY : key(s, branch);
            if (own < least && sbp_candidate_is_of(&branch->estimate, NULL)) {
                least = own;
                next = branch;
            }
        }
        s->work += s->branches.count;
        if (!next || !is_repeat(s, next, key == polish_key))
            return next;
        next->is_repeat[key == polish_key] = true;
    }
}

/* A solve is charged all that it may take as it begins, so that those which run at once do not
 * overdraw the budget together. Until a plan fits, the budget is doubled. */
static void solve_by(sbp_searching *s, branch_key *key, sbp_fitting how, int64_t work)
{
    const sbp_request *request = s->request;
    int64_t first_work = s->work;
    int first_solve = s->solves;
    for (;;) {
        int pending = sbp_workers_pending(s->workers);
        int done = s->solves - first_solve;
        int64_t spent = s->work - first_work;
        int64_t each = done ? spent / done : how.work;
        bool fits = isfinite(sbp_search_best_ns(s));
        bool is_over = fits ? is_quick(request) || sbp_request_is_stopped(request)
                            : !s->best && s->refusals >= SBP_MOST_REFUSALS;
        bool may_start =
            !is_over &&
            pending < (is_quick(request) ? SBP_SOLVES_AT_ONCE / 2 : SBP_SOLVES_AT_ONCE) &&
            spent + pending * each < work * (fits ? 1 : 2);
        sbp_branch *next = may_start ? next_by(s, key) : NULL;
        if (next)
            sbp_search_start(s, next, how);
        else if (pending)
            sbp_search_finish(s);
        else
            return;
    }
}

static bool has_config(const sbp_candidates *list, const sbp_candidate *c)
{
    for (const sbp_candidate *other = list->at; other < SBP_END(*list); other++)
        if (sbp_parallel_equal(&other->parallel, &c->parallel))
            return true;
    return false;
}

/* In another parallel config than those that are taken. */
static sbp_branch *smallest_of(const sbp_searching *s, const sbp_strategy *row,
                               const sbp_candidates *taken)
{
    sbp_branch *smallest = NULL;
    for (int b = 0; b < s->branches.count; b++) {
        sbp_branch *branch = s->branches.at[b];
        int64_t bytes = branch->estimate.least_bytes;
        if (bytes && (!smallest || bytes < smallest->estimate.least_bytes) &&
            sbp_candidate_is_of(&branch->estimate, row) && !has_config(taken, &branch->estimate))
            smallest = branch;
    }
    return smallest;
}

void sbp_search_start_smallest(sbp_searching *s, const sbp_strategy *row, int count)
{
    const sbp_request *request = s->request;
    sbp_screen_standard(s->screen, row, sbp_screen_smallest(s->screen, row),
                        sbp_effort_of(request, SBP_WORK_OF_THE_SMALLEST));
    sbp_search_grow(s);
    bool opens = !row && !request->strategy->is_baseline && !request->is_standard;
    sbp_candidates taken = {0};
    for (sbp_branch *next; taken.count < count && (next = smallest_of(s, row, &taken));) {
        *SBP_PUSH(s->arena, taken) = next->estimate;
        if (opens && next->estimate.strategy->is_baseline) {
            sbp_candidate own = sbp_candidate_opened(next->estimate);
            own.least_bytes = 0; /* so that it is not found as the smallest */
            sbp_search_start(s, sbp_search_add(s, &own), (sbp_fitting){0});
        }
        if (!next->is_begun && (row || !request->strategy->is_random))
            sbp_search_start(s, next, (sbp_fitting){0});
    }
}

/* Some baselines have no meaning on the request's own mesh. */
static bool needs_listing(const sbp_request *request, const sbp_strategy *strategy)
{
    return strategy->is_baseline && (request->has_degrees || request->micro_batch ||
                                     strategy->axes.experts || strategy->axes.context);
}

static const sbp_candidate *first_listed(const sbp_screen *screen, const sbp_strategy *row)
{
    for (int i = 0; i < screen->standard.count; i++)
        if (sbp_strategy_row(screen->standard.at[i]->candidate.strategy) == row)
            return &screen->standard.at[i]->candidate;
    return NULL;
}

void sbp_search_start_as_asked(sbp_searching *s, const sbp_strategy *row)
{
    sbp_request asked = *s->request;
    sbp_error *refusal = &s->refusal[row - sbp_strategies];
    asked.strategy = row;
    if (refusal->status)
        return;
    if (needs_listing(s->request, row)) {
        const sbp_candidate *first = first_listed(s->screen, row);
        if (!first)
            return;
        asked.stages = first->parallel.stages;
        asked.mesh = first->parallel.mesh;
        asked.accumulation = first->parallel.accumulation;
        asked.strategy = first->strategy;
    } else if (sbp_framework_refuse(s->request, row, refusal) != SBP_OK) {
        return;
    }
    sbp_candidate candidate = sbp_candidate_as_asked(s->arena, &asked);
    candidate.request = s->request;
    sbp_search_start(s, sbp_search_add(s, &candidate), (sbp_fitting){0});
}

/* It is drawn in the parallel config of the best baseline. */
static void draw(sbp_searching *s)
{
    const sbp_branch *best = next_by(s, rough_key);
    if (!best)
        return;
    sbp_candidate drawn = sbp_candidate_opened(best->estimate);
    drawn.level = 0;
    sbp_search_start(s, sbp_search_add(s, &drawn), (sbp_fitting){0});
    sbp_search_finish_all(s);
}

/* On four axes an estimate takes as long as a plan. With a pipeline it is needed all the same, for
 * the cuts and the interleaving. */
static bool has_one_config(const sbp_searching *s)
{
    return s->screen->open.count == 1 && s->request->stages == 1 &&
           sbp_mesh_split_axes(&s->request->mesh) == SBP_MAX_PLANNED_AXES;
}

static int64_t work_of_baselines(const sbp_searching *s)
{
    return s->request->is_hasty ? sbp_search_budget(s, SBP_WORK_OF_BASELINES)
                                : sbp_effort_of(s->request, SBP_WORK_OF_BASELINES);
}

/* Estimates know nothing of pins, and so say nothing of the step that there is to beat. */
static void screen_all(sbp_searching *s)
{
    const sbp_request *request = s->request;
    for (int is_open = 0; is_open < 2; is_open++) {
        sbp_cutoff cutoff = sbp_screen_fastest(s->screen, request, NULL);
        if (request->constraints.count && !request->open.mesh)
            cutoff = (sbp_cutoff){.ns = INFINITY, .bytes = cutoff.bytes};
        if (!is_open)
            sbp_screen_standard(s->screen, NULL, cutoff, work_of_baselines(s));
        else if (!has_one_config(s) && (!is_quick(request) || isinf(cutoff.ns)))
            sbp_screen_open(s->screen, cutoff, sbp_search_budget(s, SBP_WORK_OF_OPEN_LOOKS));
    }
    sbp_search_grow(s);
}

/* The best plan may be slower than the estimate by which candidates were ruled out, or that one may
 * not have fitted. */
static void screen_again(sbp_searching *s)
{
    const sbp_request *request = s->request;
    sbp_cutoff cutoff = sbp_screen_fastest(s->screen, request, NULL);
    double best_ns = sbp_search_best_ns(s);
    if (best_ns <= cutoff.ns ||
        (isfinite(best_ns) && (sbp_request_is_stopped(request) || is_quick(request))))
        return;
    cutoff = (sbp_cutoff){.ns = best_ns, .bytes = cutoff.bytes, .follows_time = isinf(best_ns)};
    cutoff = sbp_screen_followed(s->screen, NULL, cutoff);
    sbp_screen_standard(s->screen, NULL, cutoff,
                        sbp_max(0, work_of_baselines(s) - s->screen->work));
    if (!has_one_config(s))
        sbp_screen_open(s->screen, cutoff, sbp_search_budget(s, SBP_WORK_OF_OPEN_LOOKS) / 2);
    sbp_search_grow(s);
    solve_by(s, rough_key, (sbp_fitting){0}, sbp_search_budget(s, SBP_WORK_OF_ROUGH_PLANS));
}

static bool is_matched(const sbp_searching *s, const sbp_candidate *open)
{
    for (int b = 0; b < s->branches.count; b++) {
        const sbp_branch *other = s->branches.at[b];
        const sbp_candidate *c = other->is_opened ? &other->estimate : &other->solved;
        if ((other->is_opened || sbp_search_fits(s, c->cost)) && c->strategy == open->strategy &&
            sbp_parallel_equal(&c->parallel, &open->parallel) &&
            (double)c->cost.step_ns <= (double)open->cost.step_ns * SBP_NEAR_BEST)
            return true;
    }
    return false;
}

/* Auto's layouts include a baseline's. So where its estimates have fallen short of one, or one has
 * just missed the memory, the solver starts from that under a limit. */
static void open_baselines(sbp_searching *s)
{
    const sbp_branch *best = s->best ? s->best->branch : NULL;
    for (int b = 0, count = s->branches.count; b < count && s->screen->open.count; b++) {
        const sbp_candidate *solved = &s->branches.at[b]->solved;
        double excess = fmax(1, (double)solved->cost.peak_bytes / (double)s->room_bytes);
        if (!solved->cost.step_ns || !solved->strategy->is_baseline || excess > SBP_RECUT_MARGIN)
            continue;
        sbp_candidate open = sbp_candidate_opened(*solved);
        open.cost.step_ns =
            (int64_t)fmin((double)open.cost.step_ns * pow(excess, SBP_POWER_OF_EXCESS),
                          (double)INT64_MAX / 2) -
            1;
        open.least_bytes = 0;
        bool is_sparing = sbp_search_is_large(s) && s->branches.at[b] != best;
        bool is_affordable =
            open.parallel.mesh.axes <= SBP_MOST_OPEN_AXES - is_sparing || !s->request->open.mesh;
        if (is_affordable && !is_matched(s, &open))
            sbp_search_add(s, &open)->is_opened = true;
    }
}

/* Where the request leaves one parallel config, no estimate has to pick it. So it is polished at
 * once, beside the baselines. */
static void start_only_config(sbp_searching *s, sbp_fitting polishing)
{
    const sbp_branch *best = has_one_config(s) ? next_by(s, rough_key) : NULL;
    if (!best)
        return;
    sbp_candidate open = sbp_candidate_opened(best->estimate);
    open.exposure = best->estimate.exposure;
    polishing.work /= 3;
    sbp_search_start(s, sbp_search_add(s, &open), polishing);
}

static bool has_own_plan(const sbp_searching *s)
{
    const sbp_strategy *own = s->request->strategy;
    return (s->request->is_standard && !own->is_baseline) || sbp_search_best_of(s, own);
}

void sbp_branch_and_bound(sbp_searching *s)
{
    const sbp_request *request = s->request;
    screen_all(s);
    const sbp_fitting polishing = {.depth = SBP_FIT_WIDELY,
                                   .work =
                                       sbp_min(sbp_effort_of(request, SBP_WORK_OF_ONE_POLISH),
                                               sbp_search_budget(s, SBP_WORK_OF_POLISHING) / 2)};
    if (request->strategy->is_random) {
        draw(s);
    } else {
        start_only_config(s, polishing);
        solve_by(s, rough_key, (sbp_fitting){0}, sbp_search_budget(s, SBP_WORK_OF_ROUGH_PLANS));
        screen_again(s);
    }
    if (request->strategy->is_random ? !s->best : isinf(sbp_search_best_ns(s))) {
        sbp_search_start_smallest(
            s, NULL, request->strategy->is_random ? 1 : SBP_MOST_SMALLEST - request->is_hasty);
        sbp_search_finish_all(s);
    }
    if (!s->best && !has_own_plan(s)) {
        sbp_search_start_as_asked(s, request->strategy);
        sbp_search_finish_all(s);
    }
    if (request->strategy->is_random)
        return;
    open_baselines(s);
    solve_by(s, polish_key, polishing, sbp_search_budget(s, SBP_WORK_OF_POLISHING));
    if (isinf(sbp_search_best_ns(s)))
        return;
    solve_by(s, bound_key, (sbp_fitting){0}, sbp_effort_of(request, SBP_WORK_OF_THE_BOUND));
    if (!s->best->branch->is_polished)
        solve_by(s, polish_key, polishing, 1);
}

/* A plan far behind counts as it was simulated. One near the best counts with what no overlap could
 * hide, and a baseline's with its floor too, since other cuts or layouts might put them ahead. */
static double bound_of(const sbp_searching *s, const sbp_branch *branch)
{
    const sbp_candidate *estimate = &branch->estimate;
    bool is_baseline = estimate->strategy->is_baseline;
    double ns = (double)branch->solved.cost.step_ns;
    bool is_plain =
        !branch->solved.level && branch->solved.rent <= 0 && estimate->parallel.stages == 1;
    if (!sbp_candidate_is_of(estimate, NULL) || branch->is_repeat[0])
        return INFINITY;
    if (!branch->is_begun)
        return is_baseline ? (double)estimate->bound_ns : INFINITY;
    if (!sbp_search_fits(s, branch->solved.cost))
        return INFINITY;
    if (ns > sbp_search_best_ns(s) * SBP_NEAR_BEST)
        return ns;
    if (!sbp_candidate_is_rigid(&branch->solved) &&
        (branch->is_polished || branch == s->best->branch))
        ns = (double)branch->layouts_bound_ns / (is_plain ? 1 : SBP_GAIN_BESIDE_THE_OBJECTIVE);
    return is_baseline && estimate->bound_ns ? fmin(ns, (double)estimate->bound_ns) : ns;
}

int64_t sbp_search_bound_ns(const sbp_searching *s)
{
    const sbp_solving *best = s->best;
    double ns = fmin(sbp_screen_bound_ns(s->screen), (double)best->plan.candidate.cost.step_ns);
    for (int b = 0; b < s->branches.count; b++)
        ns = fmin(ns, bound_of(s, s->branches.at[b]));
    return (int64_t)fmax(1, ns);
}
