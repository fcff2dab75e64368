/* Tells each rank where a router has sent the tokens that it will meet, and makes the packings of
 * all the sparse tensors that follow from that router.
 *
 * Only ranks that trade such rows share their choices, on the host, so under data parallelism none
 * do. A replay keeps the first choices. If the rows would outgrow a buffer, those ranks route
 * nothing, and the step goes on so that all can learn of it at its end. */
#include <math.h>

#include "libsbp/ops/attributes.h"
#include "runtime/executor/task.h"

/* A way to split the tokens and the experts. */
typedef struct sbp_site {
    sbp_layout layout;
    int64_t most_rows;    /* that all its buffers have room for */
    double mean_rows;     /* of the largest shard, if the experts were chosen evenly */
    sbp_packing *packing; /* by slot */
    int64_t slots;
} rows_site;

typedef struct sbp_routing {
    int op, dim; /* the latter of the experts */
    SBP_LIST(rows_site *) sites;
    sbp_choices choices; /* of all the tokens that any site has */
    int32_t *own;        /* in staging memory: those of this rank's router */
    unsigned axes;       /* along which they are shared */
    bool splits_experts;
} routing;

static const sbp_mesh *mesh_of(const sbp_executor *e)
{
    return &e->plan->request.mesh;
}

/* That of the op that routes, from which a sparse tensor comes. */
static routing *routing_of(const sbp_executor *e, sbp_arena *arena, int t)
{
    const sbp_tensor *tensors = e->graph->tensors.at;
    const sbp_op *op = &e->graph->ops.at[tensors[t].op];
    while (!op->def->sparsity) {
        int i = 0;
        while (!sbp_is_sparse(&tensors[op->tensor[i]].sparsity))
            i++;
        op = &e->graph->ops.at[tensors[op->tensor[i]].op];
    }
    routing **known = &e->routings[op - e->graph->ops.at];
    if (!*known) {
        *known = SBP_NEW(arena, routing, 1);
        **known = (routing){.op = (int)(op - e->graph->ops.at),
                            .dim = tensors[op->tensor[op->rule->inputs]].sparsity.dim,
                            .choices.top_k = (int64_t)op->attr[SBP_ROUTE_TOP_K]};
    }
    return *known;
}

static sbp_shard box_of(const sbp_executor *e, const routing *r, const sbp_layout *layout,
                        int index)
{
    return sbp_shard_of(&e->graph->ops.at[r->op].rule->shape[0], mesh_of(e), layout, index);
}

const sbp_site *sbp_routing_site(const sbp_executor *e, sbp_arena *arena, int t,
                                 const sbp_layout *layout)
{
    const sbp_tensor *tensor = &e->graph->tensors.at[t];
    routing *r = routing_of(e, arena, t);
    sbp_layout of_box = *layout;
    for (int a = 0; a < layout->axes; a++)
        if (!sbp_is_split(layout->on[a]) || layout->on[a] > r->dim)
            of_box.on[a] = SBP_BROADCAST;
    int s = 0;
    while (s < r->sites.count && !sbp_layout_equal(&r->sites.at[s]->layout, &of_box))
        s++;
    const sbp_shard largest = box_of(e, r, &of_box, 0);
    if (s == r->sites.count) {
        const rows_site fresh = {.layout = of_box,
                                 .most_rows = INT32_MAX,
                                 .mean_rows = (double)sbp_shape_elements(&largest.shape) *
                                              tensor->sparsity.density};
        *SBP_PUSH(arena, r->sites) = sbp_copy(arena, &fresh, sizeof fresh);
    }
    int64_t width = sbp_largest_elements(&tensor->shape, mesh_of(e), layout) /
                    sbp_shape_elements(&largest.shape);
    rows_site *own = r->sites.at[s];
    own->most_rows =
        sbp_min(own->most_rows, sbp_tensor_elements(tensor, mesh_of(e), layout) / width);
    r->splits_experts |= sbp_layout_axes(&of_box, r->dim) != 0;
    return own;
}

const sbp_packing *sbp_site_packing(const sbp_site *own, int64_t micro_batch)
{
    return &own->packing[micro_batch % own->slots];
}

/* Splits nest, so all sites lie within the shard of the splits with which all of them begin. */
static sbp_layout common_layout(const sbp_executor *e, routing *r)
{
    sbp_layout common = r->sites.at[0]->layout;
    unsigned parted = 1U << r->dim; /* the dimensions on which they have disagreed */
    for (int a = 0; a < common.axes; a++) {
        unsigned dims = 0;
        bool is_common = true;
        for (int s = 0; s < r->sites.count; s++) {
            int state = r->sites.at[s]->layout.on[a];
            dims |= sbp_is_split(state) ? 1U << state : 0;
            is_common &= state == common.on[a];
        }
        if (is_common && dims && !(dims & parted))
            continue;
        parted |= dims;
        common.on[a] = SBP_BROADCAST;
        r->axes |= (unsigned)(mesh_of(e)->size[a] > 1) << a;
    }
    return common;
}

static sbp_status prepare_site(rows_site *own, const sbp_executor *e, const routing *r,
                               sbp_arena *arena, sbp_error *err)
{
    const sbp_shard box = box_of(e, r, &own->layout, e->index);
    const sbp_packing like = sbp_packing_of(&box, r->choices.top_k);
    int64_t choices = like.tokens * like.top_k;
    int32_t *lists = NULL;
    own->slots = e->in_flight[e->plan->found.layouts.flow.op[r->op].chunk];
    own->packing = SBP_NEW(arena, sbp_packing, own->slots);
    SBP_TRY(sbp_executor_staging((void **)&lists, e, own->slots * (own->most_rows + 2 * choices),
                                 sizeof *lists, err));
    for (sbp_packing *p = own->packing; p < own->packing + own->slots; p++) {
        *p = like;
        p->first_row = SBP_NEW(arena, int64_t, like.experts + 1);
        p->row = lists;
        p->choice = p->row + choices;
        p->token = p->choice + choices;
        lists = p->token + own->most_rows;
    }
    return SBP_OK;
}

static sbp_status prepare_routing(routing *r, const sbp_executor *e, sbp_arena *arena,
                                  sbp_error *err)
{
    const sbp_layout common = common_layout(e, r);
    const sbp_shard all = box_of(e, r, &common, e->index);
    r->choices.tokens = sbp_box_tokens(&all);
    int64_t count = sbp_shape_elements(&r->choices.tokens.shape) * r->choices.top_k;
    r->choices.expert = SBP_NEW(arena, int32_t, count);
    for (int s = 0; s < r->sites.count; s++)
        SBP_TRY(prepare_site(r->sites.at[s], e, r, arena, err));
    return sbp_executor_staging((void **)&r->own, e, count, sizeof *r->own, err);
}

sbp_status sbp_routings_prepare(const sbp_executor *e, sbp_arena *arena, sbp_error *err)
{
    const sbp_stage *stage = &e->plan->schedule.stage[e->stage];
    for (int o = 0; o < e->graph->ops.count; o++)
        if (e->routings[o])
            SBP_TRY(prepare_routing(e->routings[o], e, arena, err));
    for (int i = stage->first_instruction; i < stage->first_instruction + stage->instructions;
         i++) {
        sbp_task *t = &e->tasks[i];
        if (e->list[i].action != SBP_DO_RESHARD_BEGIN || !t->site)
            continue;
        t->list_entries =
            sbp_transfer_list_entries(t->transfer, t->site->most_rows, t->next_site->most_rows);
        SBP_TRY(sbp_executor_staging((void **)&t->lists, e, t->site->slots * t->list_entries,
                                     sizeof *t->lists, err));
    }
    return SBP_OK;
}

void sbp_routing_aim(const sbp_task *t, int64_t micro_batch)
{
    sbp_transfer_aim(t->transfer, sbp_site_packing(t->site, micro_batch),
                     sbp_site_packing(t->next_site, micro_batch),
                     t->lists + micro_batch % t->site->slots * t->list_entries);
}

sbp_status sbp_routings_connect(sbp_executor *e, sbp_error *err)
{
    const sbp_mesh *mesh = mesh_of(e);
    unsigned all_axes = (1U << mesh->axes) - 1;
    int *is_needed = e->sharing_axes;
    for (int o = 0; o < e->graph->ops.count; o++)
        if (e->routings[o])
            is_needed[e->routings[o]->axes] = true;
    SBP_TRY(sbp_mpi_reduce(is_needed, (int)all_axes + 1, MPI_INT, MPI_MAX, e->comm->world,
                           "making a group", err));
    for (unsigned axes = 1; axes <= all_axes; axes++) {
        e->may_outgrow |= is_needed[axes] != 0;
        int color = e->comm->rank - e->index + sbp_group_member(mesh, axes, e->index, 0);
        if (is_needed[axes])
            SBP_TRY(
                sbp_mpi_check(MPI_Comm_split(e->comm->world, color, e->index, &e->sharers[axes]),
                              "making a group", err));
    }
    return SBP_OK;
}

/* Replicas of a router could differ by rounding, so the first one's choices hold. */
static sbp_status share_choices(const sbp_executor *e, routing *r, const sbp_call *call,
                                sbp_error *err)
{
    const sbp_layout *layout = &e->plan->found.layouts.op[r->op].layout[call->inputs];
    const sbp_shard box = box_of(e, r, layout, e->index);
    const sbp_shard own = sbp_box_tokens(&box);
    const sbp_choices *all = &r->choices;
    int64_t count = sbp_shape_elements(&all->tokens.shape) * all->top_k;
    memset(all->expert, -1, (size_t)count * sizeof *all->expert);
    if (sbp_group_index(mesh_of(e), sbp_layout_axes(layout, SBP_BROADCAST), e->index) == 0 &&
        sbp_shape_elements(&own.shape))
        sbp_cpu.copy(
            &sbp_cpu, all->expert, r->own,
            &(sbp_region_copy){.region = &own,
                               .to = &all->tokens,
                               .from = &own,
                               .element_bytes = all->top_k * (int64_t)sizeof *all->expert});
    if (!r->axes)
        return SBP_OK;
    return sbp_mpi_reduce(all->expert, (int)count, MPI_INT32_T, MPI_MAX, e->sharers[r->axes],
                          "sharing a router's choices", err);
}

/* Gives the imbalance that would have room for them, or 0 if they fit. */
static double count_rows(const routing *r, int64_t micro_batch)
{
    double imbalance = 0;
    for (int s = 0; s < r->sites.count; s++) {
        const rows_site *own = r->sites.at[s];
        sbp_packing *packing = &own->packing[micro_batch % own->slots];
        sbp_packing_count(packing, &r->choices);
        if (packing->rows > own->most_rows)
            imbalance = fmax(imbalance, (double)(packing->rows + 1) / own->mean_rows);
    }
    return imbalance;
}

sbp_status sbp_routing_choose(sbp_executor *e, int op, const sbp_task *t, sbp_error *err)
{
    routing *r = e->routings[op];
    sbp_kernel_choose(r->own, t->device, t->call);
    SBP_TRY(sbp_comm_wait(e->comm, err));
    SBP_TRY(share_choices(e, r, t->call, err));
    double imbalance = count_rows(r, e->micro_batch);
    if (r->splits_experts)
        SBP_TRY(sbp_mpi_reduce(&imbalance, 1, MPI_DOUBLE, MPI_MAX, e->sharers[r->axes],
                               "counting the experts' rows", err));
    if (imbalance > 0) {
        e->needed_imbalance = fmax(e->needed_imbalance, imbalance);
        memset(r->choices.expert, -1,
               (size_t)(sbp_shape_elements(&r->choices.tokens.shape) * r->choices.top_k) *
                   sizeof *r->choices.expert);
        count_rows(r, e->micro_batch);
    }
    for (int s = 0; s < r->sites.count; s++)
        sbp_packing_fill(&r->sites.at[s]->packing[e->micro_batch % r->sites.at[s]->slots],
                         &r->choices);
    return SBP_OK;
}
