/* Finds chains: elementwise instructions over the same elements, which a device runs in one pass,
 * and updates, which it runs in one launch. First it brings together the elementwise ones that a
 * product has come between, as in a gated feed-forward layer. */
#include "planner/schedule/schedule.h"

enum { REACH = 8 }; /* how far an instruction moves: past a product, with its weight's traffic */

/* Instructions can form a chain if they agree in this. */
typedef struct {
    const sbp_tensor *tensor; /* NULL for one that is in no chain */
    const sbp_layout *layout; /* NULL for an update */
} domain;

typedef struct {
    const sbp_graph *graph;
    const sbp_layouts *layouts;
    sbp_instruction *list; /* of one phase */
    int count;
} phase;

static domain domain_at(const phase *p, int index)
{
    if (index < 0 || index >= p->count || p->list[index].is_absorbed || p->list[index].is_tiled)
        return (domain){0};
    const sbp_instruction *instruction = &p->list[index];
    const sbp_tensor *tensors = p->graph->tensors.at;
    if (instruction->action == SBP_DO_SUM)
        return (domain){&tensors[instruction->tensor], &instruction->layout};
    if (instruction->action == SBP_DO_UPDATE)
        return (domain){&tensors[instruction->tensor], NULL};
    if (instruction->op < 0 || !p->graph->ops.at[instruction->op].def->is_elementwise)
        return (domain){0};
    const sbp_op *op = &p->graph->ops.at[instruction->op];
    for (int o = 1; o < op->rule->operands; o++)
        if (!sbp_shape_equal(&op->rule->shape[0], &op->rule->shape[o]))
            return (domain){0};
    return (domain){&tensors[op->tensor[0]], &p->layouts->op[instruction->op].layout[0]};
}

static bool are_same(domain a, domain b)
{
    if (!a.tensor || !b.tensor || a.tensor->dtype != b.tensor->dtype)
        return false;
    if (!a.layout || !b.layout)
        return a.layout == b.layout;
    bool same = sbp_shape_equal(&a.tensor->shape, &b.tensor->shape) &&
                a.tensor->sparsity.density == b.tensor->sparsity.density;
    for (int d = 0; same && d < a.tensor->shape.dims; d++)
        same = sbp_layout_axes(a.layout, d) == sbp_layout_axes(b.layout, d) &&
               (a.tensor->role[d] == SBP_ROLE_BATCH) == (b.tensor->role[d] == SBP_ROLE_BATCH);
    return same;
}

/* Whether either writes a buffer that the other names. */
static bool are_dependent(const phase *p, int first, int second)
{
    const sbp_instruction *a = &p->list[first];
    const sbp_instruction *b = &p->list[second];
    SBP_EACH_SLOT (i, a)
        SBP_EACH_SLOT (j, b)
            if (a->buffer[i] == b->buffer[j] &&
                (sbp_instruction_writes(a, p->graph, i) || sbp_instruction_writes(b, p->graph, j)))
                return true;
    return false;
}

/* Gives an instruction another place, unless it depends on one that it would pass. */
static bool move(const phase *p, int from, int to)
{
    int way = to > from ? 1 : -1;
    for (int i = from; i != to; i += way)
        if (are_dependent(p, from, i + way))
            return false;
    const sbp_instruction moved = p->list[from];
    for (int i = from; i != to; i += way)
        p->list[i] = p->list[i + way];
    p->list[to] = moved;
    return true;
}

static void join_producer(const phase *p, int index)
{
    domain own = domain_at(p, index);
    int other = index - 1;
    if (!own.layout)
        return;
    while (other > index - REACH && !are_same(own, domain_at(p, other)))
        other--;
    if (other == index - 1 || other == index - REACH ||
        p->list[other].block != p->list[index].block || !are_dependent(p, other, index))
        return;
    if (!move(p, index, other + 1) && !are_same(own, domain_at(p, other - 1)))
        move(p, other, index - 1);
}

static void count_chains(const phase *p)
{
    domain next = {0};
    for (int i = p->count - 1; i >= 0; i--) {
        domain own = domain_at(p, i);
        int following = are_same(own, next) ? p->list[i + 1].chain : 0;
        if (own.tensor)
            p->list[i].chain = 1 + (own.layout ? following % SBP_LONGEST_CHAIN : following);
        if (p->list[i].is_tiled)
            p->list[i].chain =
                1 + (i + 1 < p->count && p->list[i + 1].is_tiled ? p->list[i + 1].chain : 0);
        next = own;
    }
}

void sbp_schedule_fuse(sbp_schedule *schedule, const sbp_graph *graph, const sbp_layouts *layouts)
{
    for (int n = 0; n < sbp_pipeline_chunks(&schedule->pipeline) * SBP_PHASES; n++) {
        const int *start = &schedule->chunk[n / SBP_PHASES].phase_start[n % SBP_PHASES];
        if (start[0] == start[1])
            continue;
        const phase p = {.graph = graph,
                         .layouts = layouts,
                         .list = schedule->instructions.at + start[0],
                         .count = start[1] - start[0]};
        for (int i = 0; i < p.count; i++)
            join_producer(&p, i);
        count_chains(&p);
    }
}
