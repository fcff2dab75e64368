#include "libsbp/passes/passes.h"

enum { LONGEST_PERIOD = 128 };

/* Layers are found among the products, since exporters vary the small ops between them. */
typedef struct {
    sbp_graph *graph;
    SBP_LIST(int) products;
    double *crossing; /* the bytes that pass a cut before each op */
    int done;         /* the ops that have their block */
} finder;

static void measure_cuts(finder *f, sbp_arena *scratch)
{
    const sbp_graph *graph = f->graph;
    int *last_use = SBP_NEW(scratch, int, graph->tensors.count);
    f->crossing = SBP_NEW(scratch, double, graph->ops.count + 1);
    int64_t *fused = SBP_NEW(scratch, int64_t, graph->ops.count + 1);
    for (int o = 0; o < graph->ops.count; o++)
        for (int i = 0; i < graph->ops.at[o].rule->operands; i++)
            last_use[graph->ops.at[o].tensor[i]] = o;
    for (int t = 0; t < graph->tensors.count; t++) {
        const sbp_tensor *tensor = &graph->tensors.at[t];
        double bytes =
            (double)(sbp_shape_elements(&tensor->shape) * sbp_dtype_bytes(tensor->dtype));
        if (tensor->kind != SBP_TENSOR_ACTIVATION)
            continue;
        f->crossing[tensor->op + 1] += bytes;
        f->crossing[last_use[t] + 1] -= bytes;
        fused[tensor->op + 1] += tensor->is_fused;
        fused[last_use[t] + 1] -= tensor->is_fused;
    }
    for (int o = 0; o < graph->ops.count; o++) {
        f->crossing[o + 1] += f->crossing[o];
        fused[o + 1] += fused[o];
    }
    for (int o = 0; o < graph->ops.count; o++)
        f->crossing[o] *= fused[o] ? 1e6 : 1; /* a kernel is cut only for want of another place */
}

/* The last of the narrowest places between product `index` and the one before it. Some op is left
 * for the block that follows all layers. */
static int cut_before(const finder *f, int index)
{
    int last = index < f->products.count ? f->products.at[index] : f->graph->ops.count - 1;
    int best = last;
    for (int o = last; o > (index ? f->products.at[index - 1] : -1); o--)
        if (f->crossing[o] < f->crossing[best])
            best = o;
    return best;
}

static void add_layer(finder *f, int first, int stop)
{
    sbp_graph *graph = f->graph;
    if (stop <= first)
        return;
    for (; f->done < stop; f->done++) {
        graph->ops.at[f->done].block = graph->layers;
        graph->ops.at[f->done].layer = f->done < first ? -1 : graph->layers;
    }
    graph->layers++;
}

static bool are_alike(const finder *f, int a, int b)
{
    const sbp_op *first = &f->graph->ops.at[f->products.at[a]];
    const sbp_op *second = &f->graph->ops.at[f->products.at[b]];
    return first->rule == second->rule && first->attr == second->attr;
}

/* Takes the repetition that covers the most products, and goes on to each side of it. */
static void find_between(finder *f, int first, int stop, int depth)
{
    int start = 0;
    int period = 0;
    int covered = 0;
    for (int p = 1; p <= LONGEST_PERIOD && 2 * p <= stop - first && depth < LONGEST_PERIOD; p++)
        for (int i = first, run = 0; i + p < stop; i++) {
            run = are_alike(f, i, i + p) ? run + 1 : 0;
            if (run >= p && (run + p) / p * p > covered) {
                covered = (run + p) / p * p;
                period = p;
                start = i + 1 - run;
            }
        }
    if (!covered)
        return;
    find_between(f, first, start, depth + 1);
    for (int i = start; i < start + covered; i += period)
        add_layer(f, cut_before(f, i), cut_before(f, i + period));
    find_between(f, start + covered, stop, depth + 1);
}

void sbp_graph_find_layers(sbp_graph *graph)
{
    sbp_arena *scratch = sbp_arena_child(graph->arena);
    finder f = {.graph = graph};
    for (int o = 0; o < graph->ops.count; o++)
        if (graph->ops.at[o].def->unit != SBP_UNIT_VECTOR)
            *SBP_PUSH(scratch, f.products) = o;
    measure_cuts(&f, scratch);
    find_between(&f, 0, f.products.count, 0);
    for (; f.done < graph->ops.count; f.done++)
        graph->ops.at[f.done].block = graph->layers;
    sbp_arena_free(scratch);
}
