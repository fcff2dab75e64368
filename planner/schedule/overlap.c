/* Says, for each transfer, what software.overlap lets run beside it. One in a background stream may
 * have to be waited for at once. One in the compute stream may get a cover: the kernels into whose
 * work it is woven.
 *   tp     the product that reads what it gathers, or makes what it sums;
 *   ep     its block's kernels, in another micro-batch's pass;
 *   param  after the update, its block's forward pass. */
#include "planner/schedule/schedule.h"

typedef struct {
    const sbp_graph *graph;
    int innermost; /* the cluster's level */
    sbp_instruction *list;
    int first, stop; /* the phase at hand */
} phase_view;

static bool is_product(const phase_view *p, int i)
{
    return p->list[i].op >= 0 && p->graph->ops.at[p->list[i].op].def->unit == SBP_UNIT_MATMUL;
}

/* Of the nearest products in that direction, up to the first other op. */
static int64_t products_ns(const phase_view *p, int from, int direction)
{
    enum { MOST_STEPS = 12 };
    int64_t ns = 0;
    for (int n = 1, i = from + direction; i >= p->first && i < p->stop && n <= MOST_STEPS;
         n++, i += direction) {
        if (is_product(p, i))
            ns += p->list[i].ns;
        else if (p->list[i].op >= 0 && ns)
            break;
    }
    return ns;
}

static int64_t kernels_ns(const phase_view *p, int from, int direction)
{
    int64_t ns = 0;
    for (int i = from; i >= p->first && i < p->stop; i += direction)
        if (p->list[i].op >= 0 && p->list[i].block != p->list[from].block)
            break;
        else if (p->list[i].op >= 0)
            ns += p->list[i].ns;
    return ns;
}

static int64_t cover_of(const phase_view *p, int i, const sbp_software *software, bool is_backward)
{
    enum { EXCHANGES_OF_A_BLOCK = 2 }; /* to the experts, and back */
    const sbp_instruction *in = &p->list[i];
    const sbp_tensor *tensor = &p->graph->tensors.at[in->tensor];
    const sbp_step *step = &in->route->steps.at[in->step];
    sbp_collective collective = step->collective;
    if (sbp_is_sparse(&tensor->sparsity))
        return sbp_has(software->overlap, SBP_OVERLAP_EP)
                   ? (kernels_ns(p, i, -1) + kernels_ns(p, i, 1)) / EXCHANGES_OF_A_BLOCK
                   : 0;
    if (tensor->zone != SBP_ZONE_TOKENS || collective > SBP_ALL_GATHER)
        return 0;
    int64_t ns = products_ns(p, i, collective == SBP_ALL_GATHER ? 1 : -1);
    if (sbp_has(software->overlap, SBP_OVERLAP_TP) && collective != SBP_ALL_REDUCE &&
        step->level == p->innermost)
        return ns;
    /* An input is gathered under the product for its gradient, which is summed under the weight's.
     * NCCL's kernels take processors from those, so only half of the time is won.
     */
    bool is_beside_weight = collective != SBP_ALL_GATHER || in->purpose == SBP_FOR_BACKWARD;
    return is_backward && in->purpose != SBP_FOR_FORWARD && is_beside_weight && software->runtime &&
                   software->runtime->overlaps_backward
               ? sbp_min(ns, in->ns) / 2
               : 0;
}

static void settle_phase(const phase_view *p, const sbp_software *software, sbp_phase phase,
                         int64_t *forward_ns)
{
    for (int i = p->first; i < p->stop; i++) {
        sbp_instruction *in = &p->list[i];
        if (phase == SBP_PHASE_FORWARD && in->op >= 0)
            forward_ns[in->block] += in->ns;
        if (in->action != SBP_DO_RESHARD_BEGIN || in->tensor < 0 || in->route->placement[0].ranks)
            continue;
        bool has_param = sbp_has(software->overlap, SBP_OVERLAP_PARAM);
        if (in->stream == SBP_STREAM_GATHER)
            in->blocks = !has_param;
        else if (in->stream == SBP_STREAM_SCATTER || in->stream == SBP_STREAM_REDUCE)
            in->blocks = !sbp_has(software->overlap, SBP_OVERLAP_GRAD);
        else if (phase == SBP_PHASE_UPDATE && has_param && software->runtime &&
                 software->runtime->hides_updated_weights && in->block > 0)
            in->cover_ns = forward_ns[in->block];
        else if (in->stream == SBP_STREAM_COMPUTE && phase <= SBP_PHASE_BACKWARD)
            in->cover_ns = cover_of(p, i, software, phase == SBP_PHASE_BACKWARD);
    }
}

void sbp_schedule_overlap(sbp_schedule *schedule, sbp_arena *arena, const sbp_request *request)
{
    int64_t *forward_ns = SBP_NEW(arena, int64_t, request->graph->layers + 1); /* by block */
    for (sbp_phase phase = 0; phase < SBP_PHASES; phase++)
        for (int c = 0; c < sbp_pipeline_chunks(&schedule->pipeline); c++) {
            const int *start = &schedule->chunk[c].phase_start[phase];
            const phase_view p = {.graph = request->graph,
                                  .innermost = request->cluster.levels - 1,
                                  .list = schedule->instructions.at,
                                  .first = start[0],
                                  .stop = start[1]};
            settle_phase(&p, &request->software, phase, forward_ns);
        }
}
