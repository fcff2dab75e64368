/* Looks at the baselines on all cores. Those that split a replica in the same way are a family.
 * They share their floors, and no other family has a use for those. So a job is a few candidates of
 * one family, and the family that has come closest to its kernels' bounds goes first. */
#include "planner/search/screen/families.h"

#include <math.h>
#include <stdlib.h>

typedef struct sbp_family_of_schemes {
    sbp_floors floors;
    sbp_map refused; /* the variants and meshes that have no plan */
    double excess; /* the least that a step has been over its kernels' bound; 0 if none was seen */
    /* Of this round of looks. */
    sbp_listed_ones waiting;
    int next;
    bool is_busy;
    sbp_looking job;
} scheme_family;

static scheme_family *family_of(sbp_screen *screen, const sbp_candidate *c)
{
    const sbp_degrees parts = sbp_degrees_of(c->strategy, &c->parallel.mesh);
    const int key[] = {parts.context,
                       parts.tensor,
                       parts.experts,
                       parts.expert_tensor,
                       c->strategy->axes.sequence != 0,
                       c->strategy->axes.exchanged != 0};
    void **known = sbp_map_slot(&screen->family_by_degrees, key, sizeof key);
    if (!*known) {
        sbp_arena *arena = sbp_arena_apart(screen->arena);
        scheme_family *family = *known = SBP_NEW(screen->arena, scheme_family, 1);
        *family =
            (scheme_family){.floors = {.weights.arena = arena,
                                       .has_experts = sbp_graph_experts(c->request->model->graph)},
                            .refused.arena = arena};
        *SBP_PUSH(screen->arena, screen->families) = family;
    }
    return *known;
}

static bool needs_look(const sbp_listed *listed, const sbp_cutoff *cutoff)
{
    return listed->slow_ns < cutoff->ns || listed->large_bytes < cutoff->bytes;
}

static void **refusal_of(scheme_family *family, const sbp_candidate *c)
{
    intptr_t key[1 + SBP_MAX_AXES] = {(intptr_t)c->strategy};
    for (int a = 0; a < c->parallel.mesh.axes; a++)
        key[1 + a] = c->parallel.mesh.size[a];
    return sbp_map_slot(&family->refused, key, sizeof key);
}

static void look_at_some(void *context)
{
    scheme_family *family = context;
    while (family->next < family->waiting.count && family->job.work < SBP_WORK_OF_SOME_LOOKS) {
        sbp_listed *listed = family->waiting.at[family->next++];
        if (!needs_look(listed, &family->job.cutoff))
            continue;
        void **refused = refusal_of(family, &listed->candidate);
        if (*refused || !sbp_look_at_standard(&family->job, &family->floors, listed)) {
            *refused = family;
            listed->slow_ns = listed->large_bytes = INFINITY;
        }
        double excess =
            fmin(listed->likely_ns / (double)listed->candidate.kernels_ns, SBP_HOPELESS_EXCESS);
        family->excess = family->excess > 0 ? fmin(family->excess, excess) : excess;
    }
}

static int compare(double a, double b, const sbp_listed *first, const sbp_listed *second)
{
    const sbp_candidate *x = &first->candidate;
    const sbp_candidate *y = &second->candidate;
    int more_devices =
        sbp_cluster_devices(&x->request->cluster) - sbp_cluster_devices(&y->request->cluster);
    return a != b ? (a > b ? 1 : -1) : more_devices ? more_devices : x->order - y->order;
}

static int by_time(const void *left, const void *right)
{
    const sbp_listed *a = *(sbp_listed *const *)left;
    const sbp_listed *b = *(sbp_listed *const *)right;
    return compare(a->slow_ns, b->slow_ns, a, b);
}

/* Without a floor, the most micro-batches are taken to be the smallest. */
static double likely_bytes(const sbp_listed *listed)
{
    return isinf(listed->large_bytes) ? 1 / (double)listed->candidate.parallel.accumulation
                                      : listed->large_bytes;
}

static int by_memory(const void *left, const void *right)
{
    const sbp_listed *a = *(sbp_listed *const *)left;
    const sbp_listed *b = *(sbp_listed *const *)right;
    return compare(likely_bytes(a), likely_bytes(b), a, b);
}

static int line_up(sbp_screen *screen, sbp_arena *arena, const sbp_strategy *row,
                   const sbp_cutoff *cutoff)
{
    int count = 0;
    for (int i = 0; i < screen->standard.count; i++) {
        sbp_listed *listed = screen->standard.at[i];
        if (!sbp_candidate_is_of(&listed->candidate, row) || !needs_look(listed, cutoff))
            continue;
        scheme_family *family = family_of(screen, &listed->candidate);
        *SBP_PUSH(arena, family->waiting) = listed;
        count++;
    }
    for (int f = 0; f < screen->families.count; f++) {
        const sbp_listed_ones *waiting = &screen->families.at[f]->waiting;
        if (waiting->count)
            qsort(waiting->at, (size_t)waiting->count, sizeof(sbp_listed *),
                  cutoff->follows_bytes ? by_memory : by_time);
    }
    return count;
}

/* NULL if all are busy or done. */
static scheme_family *most_promising(const sbp_screen *screen, const sbp_cutoff *cutoff,
                                     double unknown_excess)
{
    scheme_family *best = NULL;
    double least = INFINITY;
    for (int f = 0; f < screen->families.count; f++) {
        scheme_family *family = screen->families.at[f];
        if (family->is_busy)
            continue;
        while (family->next < family->waiting.count &&
               !needs_look(family->waiting.at[family->next], cutoff))
            family->next++;
        if (family->next == family->waiting.count)
            continue;
        const sbp_listed *next = family->waiting.at[family->next];
        double promise = cutoff->follows_bytes
                             ? likely_bytes(next)
                             : (double)next->candidate.kernels_ns *
                                   (family->excess > 0 ? family->excess : unknown_excess);
        if (promise < least) {
            least = promise;
            best = family;
        }
    }
    return best;
}

/* A family that has not been looked at is taken to be a little worse than the best. */
static double excess_of_unknown(const sbp_screen *screen)
{
    double least = INFINITY;
    for (int f = 0; f < screen->families.count; f++)
        if (screen->families.at[f]->excess > 0)
            least = fmin(least, screen->families.at[f]->excess);
    return isinf(least) ? 1 : least * SBP_NEAR_BEST;
}

/* Returns whether the search wants no more. */
static bool look_below(sbp_screen *screen, const sbp_strategy *row, sbp_cutoff *cutoff,
                       int64_t last_work)
{
    const sbp_request *request = screen->standard.at[0]->candidate.request;
    sbp_arena *scratch = sbp_arena_child(screen->arena);
    double unknown_excess = excess_of_unknown(screen);
    int count = line_up(screen, scratch, row, cutoff);
    bool has_room = false;
    for (int done = 0;;) {
        bool is_content = has_room && request->takes_any_fit;
        /* An interrupt waits for an estimate that gives a plan. */
        bool may_start = screen->work < last_work && !is_content &&
                         !(screen->has_sure && sbp_request_is_stopped(request)) &&
                         sbp_workers_pending(screen->workers) < SBP_LOOKS_AT_ONCE;
        scheme_family *family = may_start ? most_promising(screen, cutoff, unknown_excess) : NULL;
        if (family) {
            done -= family->next;
            family->is_busy = true;
            family->job = (sbp_looking){.arena = family->refused.arena, .cutoff = *cutoff};
            sbp_workers_start(screen->workers, look_at_some, family, family->job.arena);
        } else if (sbp_workers_pending(screen->workers)) {
            family = sbp_workers_finish(
                screen->workers,
                sbp_text_of("estimating %d ways to use the cluster, of which %d are done", count,
                            (int)sbp_max(0, done))
                    .text);
            family->is_busy = false;
            done += family->next;
            has_room |= sbp_screen_take(screen, cutoff, &family->job);
        } else {
            break;
        }
    }
    for (int f = 0; f < screen->families.count; f++) {
        screen->families.at[f]->waiting = (sbp_listed_ones){0};
        screen->families.at[f]->next = 0;
    }
    sbp_arena_free(scratch);
    return screen->work >= last_work || (has_room && request->takes_any_fit) ||
           (screen->has_sure && sbp_request_is_stopped(request));
}

static double least_bound_ns(const sbp_screen *screen, const sbp_strategy *row)
{
    double ns = INFINITY;
    for (int i = 0; i < screen->standard.count; i++)
        if (sbp_candidate_is_of(&screen->standard.at[i]->candidate, row))
            ns = fmin(ns, screen->standard.at[i]->slow_ns);
    return ns;
}

double sbp_screen_bound_ns(const sbp_screen *screen)
{
    return least_bound_ns(screen, NULL);
}

/* A far cutoff would let many through to their estimates before the best is found. So it rises from
 * the least bound in steps, until an estimate holds it down. */
void sbp_screen_standard(sbp_screen *screen, const sbp_strategy *row, sbp_cutoff cutoff,
                         int64_t work)
{
    if (!screen->standard.count)
        return;
    const sbp_request *request = screen->standard.at[0]->candidate.request;
    int64_t last_work = screen->work + work;
    bool deepens =
        cutoff.follows_time && isinf(cutoff.ns) && !request->takes_any_fit && !request->is_hasty;
    for (double ns = 1; deepens && isinf(cutoff.ns) && !sbp_request_is_stopped(request);) {
        sbp_cutoff near = cutoff;
        near.ns = ns = fmax(ns, least_bound_ns(screen, row)) * SBP_DEEPENING;
        if (isinf(ns) || look_below(screen, row, &near, last_work - work / 4))
            break;
        cutoff = sbp_screen_followed(screen, row, cutoff);
    }
    look_below(screen, row, &cutoff, last_work);
}
