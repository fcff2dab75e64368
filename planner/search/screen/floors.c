/* What activations take does not depend on the replicas, the stages or ZeRO. A smaller micro-batch
 * never takes less for each sample, and a larger one never less in all. What weights take does not
 * depend on the micro-batch. */
#include "planner/search/screen/floors.h"

#include <math.h>

/* The fullest replica decides, but experts take rows from the others too. */
static double share_of(const sbp_floors *floors, const sbp_candidate *c, int64_t samples)
{
    double share = (double)samples / sbp_degrees_of(c->strategy, &c->parallel.mesh).data;
    return floors->has_experts && c->strategy->axes.experts ? share : ceil(share);
}

/* How much of an outline's time and memory a share takes at least. */
static double scale_of(const sbp_known_outline *o, double share)
{
    return o->samples == share ? 1 : fmin(1, share / ceil(o->samples));
}

sbp_known_outline *sbp_floors_outline(sbp_floors *floors, const sbp_candidate *candidate,
                                      int64_t samples)
{
    double share = share_of(floors, candidate, samples);
    for (sbp_known_outline *o = floors->outlines.at; o < SBP_END(floors->outlines); o++)
        if (o->samples == share)
            return o;
    return NULL;
}

void sbp_floors_add_outline(sbp_floors *floors, const sbp_candidate *candidate, int64_t samples,
                            const sbp_block_cost *blocks)
{
    *SBP_PUSH(floors->weights.arena, floors->outlines) =
        (sbp_known_outline){.samples = share_of(floors, candidate, samples),
                            .zero = candidate->zero,
                            .of_mode = {blocks}};
}

const sbp_block_cost **sbp_floors_weights(sbp_floors *floors, const sbp_candidate *candidate)
{
    const sbp_parallel *parallel = &candidate->parallel;
    struct {
        sbp_mesh mesh;
        sbp_axis_roles axes;
        int zero, accumulates, has_stages;
    } key = {.mesh.axes = parallel->mesh.axes,
             .axes = candidate->strategy->axes,
             .zero = candidate->zero,
             .accumulates = parallel->accumulation > 1,
             .has_stages = parallel->stages > 1};
    memcpy(key.mesh.size, parallel->mesh.size, (size_t)key.mesh.axes * sizeof *key.mesh.size);
    return (const sbp_block_cost **)sbp_map_slot(&floors->weights, &key, sizeof key);
}

static int64_t scaled(int64_t amount, double scale)
{
    return (int64_t)((double)amount * scale);
}

/* The links' times of both parts go into those of the weights. */
static sbp_block_cost floor_block(const sbp_block_cost *activations, double scale,
                                  const sbp_block_cost *weights)
{
    const sbp_least_times *own = &activations->of_activations;
    sbp_block_cost floor = {.of_weights = weights->of_weights,
                            .front_ns[1] = scaled(own->device_ns[SBP_BACKWARD], scale),
                            .weights_ns = scaled(activations->weights_ns, scale),
                            .update_ns = weights->of_weights.update_ns,
                            .lasting_bytes = weights->lasting_bytes,
                            .late_bytes = weights->late_bytes,
                            .held_bytes = scaled(activations->held_bytes, scale)};
    for (int pass = 0; pass < SBP_PASSES; pass++) {
        int64_t ns = scaled(own->device_ns[pass], scale) + weights->of_weights.device_ns[pass];
        floor.took_ns[pass] = sbp_with_host_ns(ns, activations->host_ns[pass != SBP_FORWARD]);
        for (int link = 0; link < SBP_LINKS; link++)
            floor.of_weights.link_ns[link][pass] += scaled(own->link_ns[link][pass], scale);
    }
    return floor;
}

/* The nearest outline that has this mode, or NULL. */
static const sbp_known_outline *best_outline(const sbp_floors *floors, double share, int mode)
{
    const sbp_known_outline *best = NULL;
    double least = INFINITY;
    for (const sbp_known_outline *o = floors->outlines.at; o < SBP_END(floors->outlines); o++) {
        /* A larger one misses only what is fixed, and a smaller one a part of all. */
        double distance = o->samples >= share ? 1 - share / o->samples : share / o->samples;
        bool speaks =
            o->samples >= share || o->samples == floor(o->samples) || ceil(o->samples) <= share;
        if (o->of_mode[mode] && speaks && distance < least) {
            least = distance;
            best = o;
        }
    }
    return best;
}

bool sbp_floors_recall(sbp_profiles *out, sbp_arena *arena, sbp_floors *floors,
                       const sbp_candidate *candidate, int64_t samples)
{
    static const sbp_block_cost none;
    double share = share_of(floors, candidate, samples);
    int blocks = out->reduced->graph->layers + 1;
    const sbp_block_cost *weights =
        candidate->zero == SBP_AUTO ? NULL : *sbp_floors_weights(floors, candidate);
    out->is_floor = true;
    for (int mode = 0; mode < SBP_COUNT(out->of_mode); mode++) {
        const sbp_known_outline *o = best_outline(floors, share, mode);
        if (!o)
            return mode > 0;
        double scale = scale_of(o, share);
        sbp_block_cost *block = SBP_NEW(arena, sbp_block_cost, blocks);
        for (int b = 0; b < blocks; b++) {
            block[b] = floor_block(&o->of_mode[mode][b], scale, weights ? &weights[b] : &none);
            if (o->zero == candidate->zero) /* gathered weights are among them */
                block[b].working_bytes = scaled(o->of_mode[mode][b].least_working_bytes, scale);
        }
        out->of_mode[mode] = (sbp_profile){
            .block = block, .copy = SBP_NEW(arena, sbp_block_cost, out->reduced->sharings.count)};
    }
    return true;
}

sbp_profiles sbp_floors_of(sbp_arena *arena, const sbp_profiles *profiles)
{
    sbp_profiles floors = *profiles;
    int blocks = profiles->reduced->graph->layers + 1;
    floors.is_floor = true;
    for (int mode = 0; mode < SBP_COUNT(floors.of_mode) && floors.of_mode[mode].block; mode++) {
        const sbp_block_cost *own = profiles->of_mode[mode].block;
        sbp_block_cost *block = floors.of_mode[mode].block = SBP_NEW(arena, sbp_block_cost, blocks);
        for (int b = 0; b < blocks; b++) {
            block[b] = floor_block(&own[b], 1, &own[b]);
            block[b].working_bytes = own[b].least_working_bytes;
            if (profiles->request->stages == 1 && b + 1 < blocks) /* the head's has the holes too */
                block[b].working_bytes = own[b].working_bytes;
        }
    }
    return floors;
}
