#include "planner/search/screen/reduced.h"

enum { LONGEST_PERIOD = 8 }; /* Gemma 3's layers have one of 6 */

static bool are_tensors_alike(const sbp_tensor *a, const sbp_tensor *b)
{
    return a->dtype == b->dtype &&
           (a->kind == SBP_TENSOR_PARAMETER) == (b->kind == SBP_TENSOR_PARAMETER) &&
           a->is_state == b->is_state && a->is_fused == b->is_fused && a->is_frozen == b->is_frozen;
}

/* In all that an op's cost depends on. Rules and attributes are interned. */
static bool are_alike(const sbp_graph *graph, const sbp_op *a, const sbp_op *b, int count)
{
    for (int i = 0; i < count; i++) {
        if (a[i].def != b[i].def || a[i].rule != b[i].rule || a[i].attr != b[i].attr ||
            a[i].is_fused != b[i].is_fused || (a[i].layer < 0) != (b[i].layer < 0))
            return false;
        for (int o = 0; o < a[i].rule->operands; o++)
            if (!are_tensors_alike(&graph->tensors.at[a[i].tensor[o]],
                                   &graph->tensors.at[b[i].tensor[o]]))
                return false;
    }
    return true;
}

/* `number` has each of the model's tensors' in the reduced graph, plus 1. */
static void copy_op(sbp_graph *reduced, const sbp_graph *model, const sbp_op *original, int *number)
{
    sbp_op op = *original;
    op.name = "";
    op.rule = sbp_intern(&reduced->rules, op.rule, sizeof *op.rule);
    op.attr = sbp_intern(&reduced->rules, op.attr, sizeof(sbp_attrs));
    op.origin = NULL;
    op.block = reduced->layers;
    if (op.layer >= 0)
        op.layer = op.block;
    for (int o = 0; o < op.rule->operands; o++) {
        if (!number[op.tensor[o]]) {
            sbp_tensor *tensor = SBP_PUSH(reduced->arena, reduced->tensors);
            *tensor = model->tensors.at[op.tensor[o]];
            tensor->name = "";
            if (tensor->op >= 0)
                tensor->op = reduced->ops.count;
            number[op.tensor[o]] = reduced->tensors.count;
        }
        op.tensor[o] = number[op.tensor[o]] - 1;
    }
    *SBP_PUSH(reduced->arena, reduced->ops) = op;
}

static void find_crossings(sbp_reduced *reduced, const sbp_graph *model, sbp_arena *scratch)
{
    bool *seen = SBP_NEW(scratch, bool, model->tensors.count);
    for (const sbp_op *op = SBP_END(model->ops); op-- > model->ops.at;)
        for (int i = 0; i < op->rule->inputs; i++) {
            const sbp_tensor *tensor = &model->tensors.at[op->tensor[i]];
            if (tensor->op < 0 || seen[op->tensor[i]])
                continue;
            seen[op->tensor[i]] = true;
            int made = model->ops.at[tensor->op].block;
            int64_t bytes = sbp_min(sbp_shape_elements(&tensor->shape), SBP_MOST_OF_A_BLOCK) *
                            sbp_dtype_bytes(tensor->dtype);
            for (int b = made; b < op->block; b++) {
                reduced->crossing[b].bytes += bytes;
                reduced->crossing[b].far_bytes += op->block > made + 1 ? bytes : 0;
            }
        }
}

static void add_sharing(sbp_reduced *reduced, sbp_arena *arena, const int *users, int count)
{
    int *before = SBP_NEW(arena, int, reduced->blocks + 1);
    for (int b = 0; b < reduced->blocks; b++)
        before[b + 1] = before[b] + (before[b] < count && users[before[b]] == b);
    *SBP_PUSH(arena, reduced->sharings) = (sbp_sharing){users[0], before};
}

static void find_sharings(sbp_reduced *reduced, sbp_arena *arena, const sbp_graph *model,
                          const int *number)
{
    sbp_arena *scratch = sbp_arena_child(arena);
    SBP_LIST(int) *users = sbp_alloc(scratch, (size_t)model->tensors.count, sizeof *users);
    for (const sbp_op *op = model->ops.at; op < SBP_END(model->ops); op++)
        for (const int *t = op->tensor; t < op->tensor + op->rule->inputs; t++)
            if (model->tensors.at[*t].kind == SBP_TENSOR_PARAMETER && number[*t] &&
                (!users[*t].count || users[*t].at[users[*t].count - 1] != op->block))
                *SBP_PUSH(scratch, users[*t]) = op->block;
    sbp_map known = {.arena = scratch};
    reduced->sharing_of = SBP_NEW(arena, int, reduced->graph->tensors.count);
    for (int t = 0; t < model->tensors.count; t++) {
        if (users[t].count < 2)
            continue;
        int *own = &reduced->sharing_of[number[t] - 1];
        void **first = sbp_map_slot(&known, users[t].at, (size_t)users[t].count * sizeof(int));
        if (!*first) {
            add_sharing(reduced, arena, users[t].at, users[t].count);
            *own = reduced->sharings.count;
            *first = own;
        }
        *own = *(int *)*first;
    }
    sbp_arena_free(scratch);
}

static bool *find_widely_read(sbp_arena *arena, sbp_arena *scratch, const sbp_graph *graph)
{
    bool *is_read_widely = SBP_NEW(arena, bool, graph->tensors.count);
    int *last_reader = SBP_NEW(scratch, int, graph->tensors.count); /* its block, plus 1 */
    for (const sbp_op *op = graph->ops.at; op < SBP_END(graph->ops); op++)
        for (const int *t = op->tensor; t < op->tensor + op->rule->inputs; t++) {
            is_read_widely[*t] |= graph->tensors.at[*t].kind != SBP_TENSOR_PARAMETER &&
                                  last_reader[*t] && last_reader[*t] != op->block + 1;
            last_reader[*t] = op->block + 1;
        }
    return is_read_widely;
}

/* A number for each block, which like blocks share if they are near each other. */
static int *find_kinds(sbp_arena *arena, const sbp_graph *model, const int *first)
{
    int *kind = SBP_NEW(arena, int, model->layers + 1);
    for (int b = 0; b <= model->layers; b++) {
        int count = first[b + 1] - first[b];
        kind[b] = b;
        for (int like = b - 1; kind[b] == b && like >= sbp_max(0, b - LONGEST_PERIOD); like--)
            if (count == first[like + 1] - first[like] &&
                are_alike(model, model->ops.at + first[like], model->ops.at + first[b], count))
                kind[b] = kind[like];
    }
    return kind;
}

/* The blocks that repeat those a period before them. */
typedef struct {
    int period;
    int *repeats;      /* by block: how many in a row do so, up to it */
    bool *is_left_out; /* whole periods are */
    int left_out;
} pattern;

static pattern pattern_of(sbp_arena *arena, const int *kind, int blocks, int period, int leading,
                          int trailing)
{
    pattern p = {.period = period,
                 .repeats = SBP_NEW(arena, int, blocks + 1),
                 .is_left_out = SBP_NEW(arena, bool, blocks)};
    for (int b = period; b < blocks; b++)
        p.repeats[b] = kind[b] == kind[b - period] ? p.repeats[b - 1] + 1 : 0;
    int after = period - 1 + trailing;
    for (int b = 0; b + after < blocks; b++) {
        if (p.is_left_out[b] || p.repeats[b] < leading ||
            p.repeats[b + after] != p.repeats[b] + after)
            continue;
        for (int i = 0; i < period; i++)
            p.is_left_out[b + i] = true;
        p.left_out += period;
    }
    return p;
}

static pattern best_pattern(sbp_arena *arena, const int *kind, int blocks, int leading,
                            int trailing)
{
    pattern best = pattern_of(arena, kind, blocks, 1, leading, trailing);
    for (int period = 2; period <= LONGEST_PERIOD; period++) {
        const pattern other = pattern_of(arena, kind, blocks, period, leading, trailing);
        if (other.left_out > best.left_out)
            best = other;
    }
    return best;
}

sbp_reduced sbp_reduced_of(sbp_arena *arena, const sbp_graph *model, int leading, int trailing)
{
    sbp_graph *graph = sbp_graph_new(arena);
    int blocks = model->layers + 1;
    graph->has_scores = model->has_scores;
    graph->tiles_logits = model->tiles_logits;
    graph->is_reduced = true;
    sbp_reduced reduced = {.graph = graph,
                           .blocks = blocks,
                           .stand_in = SBP_NEW(arena, int, blocks),
                           .repeats = SBP_NEW(arena, int, blocks),
                           .steady = SBP_NEW(arena, int, blocks),
                           .crossing = SBP_NEW(arena, sbp_crossing_bytes, blocks)};
    sbp_arena *scratch = sbp_arena_child(arena);
    int *number = SBP_NEW(scratch, int, model->tensors.count);
    int *first = SBP_NEW(scratch, int, blocks + 1); /* op of each block */
    const sbp_op *ops = model->ops.at;
    for (int o = 0; o < model->ops.count; o++)
        first[ops[o].block + 1] = o + 1;
    const pattern p =
        best_pattern(scratch, find_kinds(scratch, model, first), blocks, leading, trailing);
    for (int b = 0; b < blocks; b++) {
        if (p.is_left_out[b]) {
            reduced.stand_in[b] = reduced.stand_in[b - p.period];
            for (int o = first[b]; o < first[b + 1]; o++)
                for (int i = ops[o].rule->inputs; i < ops[o].rule->operands; i++)
                    number[ops[o].tensor[i]] =
                        number[ops[o - first[b] + first[b - p.period]].tensor[i]];
        } else {
            graph->layers += b > 0;
            reduced.stand_in[b] = reduced.steady[graph->layers] = graph->layers;
            for (int o = first[b]; o < first[b + 1]; o++)
                copy_op(graph, model, &ops[o], number);
        }
        reduced.repeats[reduced.stand_in[b]]++;
        bool ends_run =
            p.period == 1 && p.repeats[b] + 1 >= leading + trailing && !p.repeats[b + 1];
        for (int i = 0; i < leading + trailing && ends_run; i++)
            reduced.steady[graph->layers - i] = graph->layers - trailing;
    }
    graph->is_imported = model->is_imported;
    graph->loss = model->loss < 0 ? -1 : number[model->loss] - 1;
    find_crossings(&reduced, model, scratch);
    find_sharings(&reduced, arena, model, number);
    reduced.is_read_widely = find_widely_read(arena, scratch, graph);
    sbp_arena_free(scratch);
    return reduced;
}
