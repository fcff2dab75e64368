/* Reads a ZeRO stage off a plan's layouts. It is that of most parameters, by their elements. */
#include "planner/layouts/scheme.h"

#include <string.h>

enum { STAGES = 4 };

static const sbp_station station_of_stage[STAGES] = {SBP_AT_STATE, SBP_AT_STATE, SBP_AT_GRADIENT,
                                                     SBP_AT_SOURCE};

typedef struct {
    const sbp_request *request;
    const sbp_layouts *layouts;
    sbp_strategy standard;
} shard_reading;

const char *sbp_name_in_any_layer(sbp_arena *arena, const char *name)
{
    const char *dot = sbp_layer_number_in(name);
    return dot ? sbp_print(arena, "*%s", dot + 1 + strspn(dot + 1, "0123456789")) : name;
}

/* The axes along which the scheme would have copies of a parameter; none for any other tensor. */
static unsigned open_axes(const shard_reading *r, int t)
{
    const sbp_mesh *mesh = &r->request->mesh;
    const sbp_tensor *tensor = &r->request->graph->tensors.at[t];
    if (tensor->kind != SBP_TENSOR_PARAMETER || tensor->is_state)
        return 0;
    const sbp_layout base = sbp_strategy_layout(&r->standard, tensor, mesh);
    unsigned open = 0;
    for (int a = 0; a < mesh->axes; a++)
        if (mesh->size[a] > 1 && !sbp_is_split(base.on[a]))
            open |= sbp_axis_bit(mesh, a);
    return tensor->role[0] == SBP_ROLE_EXPERT ? open : open & ~r->standard.axes.tensor;
}

/* Those of them along which it is split in what this stage shards. */
static unsigned sharded_axes(const shard_reading *r, int t, int stage)
{
    const sbp_mesh *mesh = &r->request->mesh;
    unsigned split = 0;
    for (int a = 0; a < mesh->axes; a++)
        if (sbp_is_split(r->layouts->tensor[t][station_of_stage[stage]].on[a]))
            split |= sbp_axis_bit(mesh, a);
    return split & open_axes(r, t);
}

/* -1 where it has no say: below stage 3, a frozen parameter suits any. */
static int stage_of(const shard_reading *r, int t)
{
    int stage = STAGES - 1;
    if (!open_axes(r, t) || (!r->layouts->flow.tensor[t].is_trained && !sharded_axes(r, t, stage)))
        return -1;
    while (stage > 0 && !sharded_axes(r, t, stage))
        stage--;
    return stage;
}

static double elements_of(const shard_reading *r, int t)
{
    return (double)sbp_shape_elements(&r->request->graph->tensors.at[t].shape);
}

static int commonest_stage(const shard_reading *r)
{
    double votes[STAGES] = {0};
    double unsharded = 0;
    for (int t = 0; t < r->request->graph->tensors.count; t++) {
        int stage = stage_of(r, t);
        if (stage >= 0)
            votes[stage] += elements_of(r, t);
        if (stage < STAGES - 1 && open_axes(r, t))
            unsharded += elements_of(r, t);
    }
    int most = 0;
    for (int stage = 1; stage < STAGES - 1; stage++)
        most = votes[stage] > votes[most] ? stage : most;
    return votes[STAGES - 1] > unsharded ? STAGES - 1 : most;
}

/* The axes along which most parameters of a stage are not split, in what stage `shards` does.
 * Experts have no copies along their own axes either. */
static unsigned replica_axes(const shard_reading *r, int stage, int shards)
{
    unsigned replicas = 0;
    for (unsigned bit = 1; bit < 1U << r->request->mesh.axes; bit <<= 1) {
        double margin = 0;
        for (int t = 0; t < r->request->graph->tensors.count; t++) {
            bool is_expert = r->request->graph->tensors.at[t].role[0] == SBP_ROLE_EXPERT;
            bool has_copies = open_axes(r, t) & ~sharded_axes(r, t, shards) & bit;
            if ((is_expert || open_axes(r, t) & bit) && stage_of(r, t) == stage &&
                (shards == stage || r->layouts->flow.tensor[t].is_trained))
                margin += has_copies ? elements_of(r, t) : -elements_of(r, t);
        }
        replicas |= margin > 0 ? bit : 0;
    }
    return replicas;
}

/* Parameters that depart in one way. */
typedef struct {
    double elements;
    int largest; /* the first such */
} departing;

static void count_in(departing *some, const shard_reading *r, int t)
{
    if (some->elements == 0 || elements_of(r, t) > elements_of(r, some->largest))
        some->largest = t;
    some->elements += elements_of(r, t);
}

static double percent_of(departing some, const shard_reading *r)
{
    return 100 * some.elements / (double)sbp_max(1, sbp_graph_parameter_count(r->request->graph));
}

static void note_other_stage(sbp_scheme *scheme, sbp_arena *arena, const shard_reading *r,
                             int stage)
{
    const sbp_graph *graph = r->request->graph;
    departing some = {0};
    for (int t = 0; t < graph->tensors.count; t++) {
        bool is_whole = stage == 0 && scheme->zero == 3 && stage_of(r, t) < 0 && open_axes(r, t);
        if (stage_of(r, t) == stage || is_whole)
            count_in(&some, r, t);
    }
    double percent = percent_of(some, r);
    if (percent >= 1)
        *SBP_PUSH(arena, scheme->departures) =
            sbp_print(arena, "%.0f%% of the parameters have ZeRO %d, such as %s", percent, stage,
                      graph->tensors.at[some.largest].name);
}

/* Those of the scheme's stage that are sharded over other devices than it has. */
static void note_other_groups(sbp_scheme *scheme, sbp_arena *arena, const shard_reading *r,
                              unsigned replicas)
{
    const sbp_graph *graph = r->request->graph;
    departing some = {0};
    for (int t = 0; t < graph->tensors.count; t++)
        if (stage_of(r, t) == scheme->zero &&
            sharded_axes(r, t, scheme->zero) != (open_axes(r, t) & ~replicas))
            count_in(&some, r, t);
    double percent = percent_of(some, r);
    if (percent >= 1)
        *SBP_PUSH(arena, scheme->departures) = sbp_print(
            arena, "%.0f%% of the parameters are sharded otherwise, such as %s over %d", percent,
            sbp_name_in_any_layer(arena, graph->tensors.at[some.largest].name),
            sbp_axes_devices(&r->request->mesh, sharded_axes(r, some.largest, scheme->zero)));
}

/* Axes that split different dimensions take a collective each, where the standard has one for all.
 */
static void note_steps(sbp_scheme *scheme, sbp_arena *arena, const shard_reading *r)
{
    const sbp_mesh *mesh = &r->request->mesh;
    departing some = {0};
    for (int t = 0; t < r->request->graph->tensors.count && scheme->zero > 0; t++) {
        const sbp_layout *layout = &r->layouts->tensor[t][station_of_stage[scheme->zero]];
        unsigned axes = open_axes(r, t) ? sharded_axes(r, t, scheme->zero) : 0;
        unsigned dims = 0;
        for (int a = 0; a < mesh->axes; a++)
            if (axes & sbp_axis_bit(mesh, a))
                dims |= 1U << layout->on[a];
        if (dims & (dims - 1))
            count_in(&some, r, t);
    }
    double percent = percent_of(some, r);
    if (percent >= 1)
        *SBP_PUSH(arena, scheme->departures) = sbp_print(
            arena, "%.0f%% of the parameters are gathered axis by axis, not in one collective",
            percent);
}

void sbp_scheme_read_sharding(sbp_scheme *scheme, sbp_arena *arena, const sbp_request *request,
                              const sbp_layouts *layouts, bool is_known)
{
    const shard_reading r = {.request = request, .layouts = layouts, .standard.axes = scheme->axes};
    const sbp_mesh *mesh = &request->mesh;
    unsigned data = ~(scheme->axes.tensor | scheme->axes.context);
    if (!is_known) {
        scheme->zero = commonest_stage(&r);
        unsigned replicas = scheme->zero ? replica_axes(&r, scheme->zero, scheme->zero) : 0;
        unsigned of_state = scheme->zero ? replica_axes(&r, scheme->zero, 1) : 0;
        scheme->axes.replicas = replicas & data;
        if (scheme->zero)
            note_other_groups(scheme, arena, &r, replicas);
        if (replicas & scheme->axes.context)
            *SBP_PUSH(arena, scheme->departures) = sbp_print(
                arena, "ZeRO keeps %d copies in each group of CP, which it usually shards over too",
                sbp_axes_devices(mesh, replicas & scheme->axes.context));
        if (replicas & ~of_state && sbp_graph_trainable_count(request->graph))
            *SBP_PUSH(arena, scheme->departures) =
                sbp_print(arena, "the optimizer's state is sharded over %d times as many devices",
                          sbp_axes_devices(mesh, replicas & ~of_state));
    }
    note_steps(scheme, arena, &r);
    for (int stage = 0; stage < STAGES && (!is_known || request->constraints.count); stage++)
        if (stage != scheme->zero)
            note_other_stage(scheme, arena, &r, stage);
}
