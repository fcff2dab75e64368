/* The compute stream and the activations do not depend on the replicas, the stages or ZeRO, and a
 * smaller micro-batch never takes less for each sample. What weights take does not depend on the
 * micro-batch. */
#include "planner/search/floors.h"

#include <math.h>

typedef struct {
    double samples; /* of a replica */
    double front_ns;
    sbp_profile of_mode[3];
} known_outline;
typedef SBP_LIST(known_outline) known_outlines;

typedef struct {
    double ns, bytes;
    const int *stand_in;
    const sbp_block_cost *block; /* NULL until they are known */
} known_weights;

static void *find(sbp_map *map, const sbp_candidate *c, bool is_of_weights, size_t size)
{
    const sbp_axis_roles *axes = &c->strategy->axes;
    const sbp_degrees parts = sbp_degrees_of(c->strategy, &c->parallel.mesh);
    const int key[] = {parts.context,
                       parts.tensor,
                       parts.experts,
                       parts.expert_tensor,
                       axes->sequence != 0,
                       axes->exchanged != 0,
                       is_of_weights ? parts.data : 0,
                       is_of_weights ? parts.shard : 0,
                       is_of_weights ? c->zero : 0,
                       is_of_weights && c->parallel.accumulation > 1};
    void **slot = sbp_map_slot(map, key, sizeof key);
    if (!*slot)
        *slot = sbp_alloc(map->arena, 1, size);
    return *slot;
}

static double share_of(const sbp_candidate *c, int64_t samples)
{
    return (double)samples / sbp_degrees_of(c->strategy, &c->parallel.mesh).data;
}

/* How much of an outline's time and memory a share takes at least. Where that outline's replicas
 * were uneven, it speaks only for the same share. */
static double scale_of(const known_outline *o, double share)
{
    return o->samples == share               ? 1
           : o->samples == floor(o->samples) ? fmin(1, share / o->samples)
                                             : 0;
}

/* The one that gives the highest floor, or NULL. */
static const known_outline *best_outline(sbp_floors *floors, const sbp_candidate *c, double share)
{
    const known_outlines *known = find(&floors->outlines, c, false, sizeof *known);
    const known_outline *best = NULL;
    double most_ns = 0;
    for (const known_outline *o = known->at; o < SBP_END(*known); o++) {
        if (o->samples == share)
            return o;
        if (o->front_ns * scale_of(o, share) > most_ns) {
            most_ns = o->front_ns * scale_of(o, share);
            best = o;
        }
    }
    return best;
}

sbp_floor sbp_floor_of(sbp_floors *floors, const sbp_candidate *candidate, int64_t samples)
{
    double share = share_of(candidate, samples);
    const known_outline *o = best_outline(floors, candidate, share);
    const known_weights *weights = find(&floors->weights, candidate, true, sizeof *weights);
    return (sbp_floor){.front_ns = o ? o->front_ns * scale_of(o, share) : 0,
                       .is_exact = o && o->samples == share,
                       .weights_ns = weights->ns,
                       .lasting_bytes = weights->bytes};
}

static sbp_block_cost scaled_block(const sbp_block_cost *from, double scale)
{
    sbp_block_cost to = {.held_bytes = (int64_t)((double)from->held_bytes * scale)};
    for (int pass = 0; pass < 2; pass++)
        to.took_ns[pass] = to.front_ns[pass] = (int64_t)((double)from->front_ns[pass] * scale);
    to.took_ns[SBP_LAST_BACKWARD] = to.took_ns[SBP_BACKWARD];
    return to;
}

bool sbp_floor_profiles(sbp_profiles *out, sbp_arena *arena, sbp_floors *floors,
                        const sbp_candidate *candidate, int64_t samples)
{
    double share = share_of(candidate, samples);
    const known_outline *o = best_outline(floors, candidate, share);
    const known_weights *weights = find(&floors->weights, candidate, true, sizeof *weights);
    const sbp_reduced *outline = out->reduced;
    for (int mode = 0; o && mode < SBP_COUNT(o->of_mode) && o->of_mode[mode].block; mode++) {
        sbp_block_cost *block = SBP_NEW(arena, sbp_block_cost, outline->graph->layers + 1);
        for (int b = 0; b <= outline->graph->layers; b++)
            block[b] = scaled_block(&o->of_mode[mode].block[b], scale_of(o, share));
        for (int b = 0; weights->block && b < outline->blocks; b++)
            block[outline->stand_in[b]].lasting_bytes =
                weights->block[weights->stand_in[b]].lasting_bytes;
        out->of_mode[mode] = (sbp_profile){
            .block = block, .copy = SBP_NEW(arena, sbp_block_cost, outline->sharings.count)};
    }
    return o;
}

sbp_profile *sbp_floors_add_outline(sbp_floors *floors, const sbp_candidate *candidate,
                                    int64_t samples, const sbp_profiles *outline)
{
    known_outlines *known = find(&floors->outlines, candidate, false, sizeof *known);
    known_outline *own = SBP_PUSH(floors->outlines.arena, *known);
    *own = (known_outline){.samples = share_of(candidate, samples)};
    for (int mode = 0; mode < SBP_COUNT(own->of_mode); mode++)
        own->of_mode[mode] = outline->of_mode[mode];
    for (int b = 0; b < outline->reduced->blocks; b++) {
        const sbp_block_cost *cost = &outline->of_mode->block[outline->reduced->stand_in[b]];
        own->front_ns += (double)(cost->front_ns[0] + cost->front_ns[1]);
    }
    return own->of_mode;
}

void sbp_floors_add_weights(sbp_floors *floors, const sbp_candidate *candidate,
                            const sbp_profiles *profiles)
{
    known_weights *own = find(&floors->weights, candidate, true, sizeof *own);
    double gather_ns = 0;
    double scatter_ns = 0;
    *own =
        (known_weights){.stand_in = profiles->reduced->stand_in, .block = profiles->of_mode->block};
    for (int b = 0; b < profiles->reduced->blocks; b++) {
        const sbp_block_cost *cost = &own->block[own->stand_in[b]];
        gather_ns += (double)(cost->gather_ns[0] + cost->gather_ns[1]);
        scatter_ns += (double)cost->scatter_ns;
        own->bytes += (double)cost->lasting_bytes;
    }
    own->ns = fmax(gather_ns, scatter_ns);
}
