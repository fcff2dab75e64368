/* The boundaries come from dynamic programming.
 *
 * State: the first c chunks, which end before block j.
 *
 * Recurrence: best(c + 1, j) = min over i of max(best(c, i), time of chunk c over blocks i to j),
 * where that time has the recomputation that the chunk needs to fit its stage, with as many
 * micro-batches in flight as the stage has. Ties go to the least sum of squares.
 *
 * Each boundary stays within a band around where it would share the time evenly, so the work is
 * linear in the chunks. Within that band the slowest chunk is as fast as it can be. */
#include <math.h>

#include "planner/search/screen/arranging.h"

enum { WIDTH = 2 * SBP_BAND + 1 }; /* blocks */

static bool copies(const sbp_sharing *s, int first, int stop)
{
    return s->first_block < first && s->users_before[stop] > s->users_before[first];
}

static double copied_bytes(const sbp_arranging *a, int first, int stop)
{
    double bytes = 0;
    for (int i = 0; i < a->reduced->sharings.count; i++)
        if (copies(&a->reduced->sharings.at[i], first, stop))
            bytes += (double)a->profile->of_mode->copy[i].lasting_bytes;
    return bytes;
}

/* What a chunk adds for parameters that the first one uses too. If it is on the first stage, they
 * need no sum between stages. */
static double copying_ns(const sbp_arranging *a, int chunk, int first, int stop)
{
    double ns = 0;
    for (int i = 0; i < a->reduced->sharings.count && a->share_of_step > 0; i++) {
        const sbp_sharing *s = &a->reduced->sharings.at[i];
        int stage = chunk % a->pipeline.stages;
        if (!copies(s, first, stop))
            continue;
        ns += (double)a->profile->of_mode->copy[i].of_weights.device_ns[SBP_BACKWARD];
        if (stage && !s->first_block && a->pipeline.interleave > 1)
            ns += a->share_of_step * (double)sbp_sum_of_copies_ns(a->profile, i, 2, 0, stage);
    }
    return ns;
}

/* Interleaved chunks share their stage's memory, so there only time counts. */
static double chunk_ns(const sbp_arranging *a, double in_flight, double lag, int first, int stop)
{
    const struct sbp_block_sums *from = &a->before[first];
    const struct sbp_block_sums *to = &a->before[stop];
    double limit = (double)sbp_estimate_limit_bytes(&a->request->cluster);
    double fixed = to->lasting_bytes - from->lasting_bytes + copied_bytes(a, first, stop) +
                   in_flight * sbp_received_bytes(a, first);
    double ns = to->ns[0] - from->ns[0];
    bool may_squeeze = a->modes > 1 || a->request->recompute != SBP_AUTO;
    double excess = 0;
    if (!may_squeeze || a->pipeline.interleave > 1)
        return ns;
    for (int mode = 0; mode < a->modes; mode++) {
        int64_t working_bytes = 0;
        for (int b = first; b < stop; b = a->next_unlike[b])
            working_bytes = sbp_max(working_bytes, sbp_block_at(a, mode, b)->working_bytes);
        double before = excess;
        double more_ns = to->ns[mode] - from->ns[mode] - ns;
        excess = fixed + in_flight * (to->held_bytes[mode] - from->held_bytes[mode]) +
                 lag * (to->deferred_bytes[mode] - from->deferred_bytes[mode]) +
                 (double)working_bytes - limit;
        if (excess <= 0)
            return mode ? ns + more_ns * before / (before - excess) : ns;
        ns += more_ns;
    }
    /* Worse than all that fit. */
    return a->before[a->blocks].ns[a->modes - 1] * (1 + excess / limit);
}

/* Without a bubble to wait in, a stage that hands over on a slow link should have fewer layers.
 * `ns` gets that time for each place in the band of the boundary before `chunk`. */
static void price_band(double *ns, const sbp_arranging *a, int chunk, int lowest)
{
    if (!a->pipeline.splits_backward || chunk == 0 || chunk == sbp_pipeline_chunks(&a->pipeline))
        return;
    for (int stop = (int)sbp_max(1, lowest); stop < sbp_min(a->blocks, lowest + WIDTH); stop++) {
        bool repeats = stop > sbp_max(1, lowest) &&
                       a->reduced->crossing[stop - 1].bytes == a->reduced->crossing[stop - 2].bytes;
        ns[stop - lowest] =
            repeats ? ns[stop - lowest - 1] : (double)sbp_crossing_ns(a, chunk - 1, stop);
    }
}

typedef struct {
    double most, squares;
    int from; /* the chunk's first block */
} state;

static void cut(sbp_arranging *a)
{
    int chunks = sbp_pipeline_chunks(&a->pipeline);
    int *lowest = SBP_NEW(a->arena, int, chunks + 1); /* of each boundary's band */
    state(*best)[WIDTH] = sbp_alloc(a->arena, (size_t)chunks + 1, sizeof *best);
    double(*crossing)[WIDTH] = sbp_alloc(a->arena, (size_t)chunks + 1, sizeof *crossing);
    for (int c = 0, even = 0; c <= chunks; c++) {
        int last = a->blocks - (chunks - c);
        even += c > 0;
        while (even < last && a->before[even].ns[0] < a->before[a->blocks].ns[0] * c / chunks)
            even++;
        lowest[c] = (c == chunks ? a->blocks : even) - SBP_BAND;
        price_band(crossing[c], a, c, lowest[c]);
        double in_flight = c ? sbp_in_flight_at(a, c - 1) : 0;
        for (int j = 0; j < WIDTH; j++) {
            int stop = lowest[c] + j;
            state *own = &best[c][j];
            *own = (state){.most = c == 0 && stop == 0 ? 0 : INFINITY};
            /* Longer chunks come later, and never take less. */
            int start =
                c > 0 && stop <= last ? (int)sbp_min(stop - 1, lowest[c - 1] + WIDTH - 1) : -1;
            for (; start >= 0 && start >= lowest[c - 1]; start--) {
                const state *rest = &best[c - 1][start - lowest[c - 1]];
                if (rest->most == INFINITY || rest->most > own->most)
                    continue;
                double ns = chunk_ns(a, in_flight, sbp_lag_at(a, c - 1), start, stop);
                if (ns > own->most)
                    break;
                ns += crossing[c][j] + crossing[c - 1][start - lowest[c - 1]] +
                      copying_ns(a, c - 1, start, stop);
                state tried = {.most = ns > rest->most ? ns : rest->most,
                               .squares = rest->squares + ns * ns,
                               .from = start};
                if (tried.most < own->most ||
                    (tried.most == own->most && tried.squares <= own->squares))
                    *own = tried;
            }
        }
    }
    int *first = SBP_NEW(a->arena, int, chunks + 1);
    first[chunks] = a->blocks;
    for (int c = chunks; c > 0; c--)
        first[c - 1] = best[c][first[c] - lowest[c]].from;
    a->pipeline.first_block = first;
}

static void cut_evenly(sbp_arranging *a)
{
    int chunks = sbp_pipeline_chunks(&a->pipeline);
    int *first = SBP_NEW(a->arena, int, chunks + 1);
    for (int c = 0; c < chunks; c++)
        first[c] = c * ((a->blocks - 1) / chunks);
    first[chunks] = a->blocks;
    a->pipeline.first_block = first;
}

void sbp_cut_pipeline(sbp_arranging *a)
{
    (sbp_splits_evenly(a->request, &a->pipeline, a->blocks - 1) ? cut_evenly : cut)(a);
}
