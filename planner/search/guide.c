#include "planner/search/guide.h"

/* A parameter with no more layouts keeps them all, since ZeRO shards it along whatever is left. */
enum { MOST_FREE_LAYOUTS = 125 };

typedef struct {
    sbp_map *splits;
    const sbp_mesh *mesh;
    int inner_from; /* the first axis that the merged mesh's second one has */
} guiding;

static sbp_splits *splits_of(const guiding *g, const sbp_shape *shape)
{
    void **slot =
        sbp_map_slot(g->splits, shape->extent, (size_t)shape->dims * sizeof *shape->extent);
    if (!*slot)
        *slot = SBP_NEW(g->splits->arena, sbp_splits, 1);
    return *slot;
}

static void allow(const guiding *g, const sbp_tensor *tensor, const sbp_layout *merged)
{
    sbp_splits *own = splits_of(g, &tensor->shape);
    for (int a = 0; a < g->mesh->axes; a++) {
        int state = merged->on[a >= g->inner_from];
        own->dims[a] |= sbp_is_split(state) ? 1U << state : 0;
    }
}

static void allow_plan(const guiding *g, const sbp_graph *graph, const sbp_layouts *layouts)
{
    for (int t = 0; t < graph->tensors.count; t++)
        for (int station = 0; station < SBP_STATIONS; station++)
            allow(g, &graph->tensors.at[t], &layouts->tensor[t][station]);
    for (int o = 0; o < graph->ops.count; o++)
        for (int i = 0; i < graph->ops.at[o].rule->operands; i++)
            allow(g, &graph->tensors.at[graph->ops.at[o].tensor[i]], &layouts->op[o].layout[i]);
}

/* With the fastest plan, and with one that saves memory and hides no traffic. Returns the work. */
static int64_t ask_merged_mesh(const guiding *g, sbp_arena *arena, sbp_request merged)
{
    const double dear = 1; /* nanoseconds a byte */
    sbp_space *space = NULL;
    if (sbp_space_new(&space, arena, &merged, (sbp_subspace){0}, NULL) != SBP_OK)
        return 0;
    for (int is_frugal = 0; is_frugal < 2; is_frugal++) {
        const sbp_goal goal = {.strategy = SBP_AUTO_STRATEGY,
                               .zero = merged.zero,
                               .flow = space->flow,
                               .exposure = is_frugal ? sbp_exposure_of(SBP_EXPOSURE_PARTS)
                                                     : sbp_least_exposure(&merged.cluster.device),
                               .rent = is_frugal ? dear : 0};
        sbp_found found;
        if (sbp_layouts_solve(&found, arena, space, &goal, NULL) == SBP_OK)
            allow_plan(g, merged.graph, &found.layouts);
    }
    return sbp_space_work(space);
}

/* Any axis may split a sample off, as data parallelism does. */
static void allow_the_usual(const guiding *g, const sbp_tensor *tensor)
{
    int layouts = 1;
    unsigned dims = 0;
    for (int a = sbp_mesh_split_axes(g->mesh); a > 0; a--)
        layouts *= tensor->shape.dims + 2;
    for (int d = 0; d < tensor->shape.dims; d++)
        if (tensor->kind == SBP_TENSOR_PARAMETER ? layouts <= MOST_FREE_LAYOUTS || d == 0
                                                 : tensor->role[d] == SBP_ROLE_BATCH)
            dims |= 1U << d;
    for (int a = 0; a < g->mesh->axes; a++)
        splits_of(g, &tensor->shape)->dims[a] |= dims;
}

sbp_status sbp_guided_space(sbp_space **out, sbp_arena *arena, const sbp_request *request,
                            const sbp_graph *outline, sbp_error *err)
{
    const sbp_mesh *mesh = &request->mesh;
    if (sbp_mesh_split_axes(mesh) < 3)
        return sbp_space_new(out, arena, request, (sbp_subspace){0}, err);
    guiding g = {.splits = sbp_copy(arena, &(sbp_map){.arena = arena}, sizeof(sbp_map)),
                 .mesh = mesh};
    sbp_request merged = *request;
    int64_t work = 0;
    merged.graph = outline;
    for (int outer = 1; ++g.inner_from < mesh->axes;) {
        outer *= mesh->size[g.inner_from - 1];
        merged.mesh = (sbp_mesh){2, {outer, sbp_mesh_devices(mesh) / outer}};
        if (mesh->size[g.inner_from - 1] == 1 || merged.mesh.size[1] == 1)
            continue;
        sbp_arena *scratch = sbp_arena_child(arena);
        work += ask_merged_mesh(&g, scratch, merged);
        sbp_arena_free(scratch);
    }
    for (const sbp_tensor *t = outline->tensors.at; t < SBP_END(outline->tensors); t++)
        allow_the_usual(&g, t);
    SBP_TRY(sbp_space_new(out, arena, request, (sbp_subspace){.guide = g.splits}, err));
    (*out)->routers->topology.work += work;
    return SBP_OK;
}
