/* What a graph has and does, in numbers. */
#include "libsbp/graph.h"

static int64_t count_parameters(const sbp_graph *graph, bool with_frozen)
{
    int64_t count = 0;
    for (const sbp_tensor *t = graph->tensors.at; t < SBP_END(graph->tensors); t++)
        if (t->kind == SBP_TENSOR_PARAMETER && !t->is_state && (with_frozen || !t->is_frozen))
            count += sbp_shape_elements(&t->shape);
    return count;
}

int64_t sbp_graph_parameter_count(const sbp_graph *graph)
{
    return count_parameters(graph, true);
}

int64_t sbp_graph_trainable_count(const sbp_graph *graph)
{
    return graph->loss >= 0 || graph->updates ? count_parameters(graph, false) : 0;
}

int64_t sbp_graph_active_count(const sbp_graph *graph)
{
    int64_t count = sbp_graph_parameter_count(graph);
    for (const sbp_op *op = graph->ops.at; op < SBP_END(graph->ops); op++)
        for (int i = 1; i < op->rule->inputs && sbp_is_experts_op(graph, op); i++) {
            const sbp_tensor *input = &graph->tensors.at[op->tensor[i]];
            double idle = 1 - graph->tensors.at[op->tensor[0]].sparsity.density;
            if (input->kind == SBP_TENSOR_PARAMETER)
                count -= llround(idle * (double)sbp_shape_elements(&input->shape));
        }
    return count;
}

sbp_text sbp_graph_parameters_text(const sbp_graph *graph)
{
    int64_t all = sbp_graph_parameter_count(graph);
    int64_t active = sbp_graph_active_count(graph);
    int64_t trainable = count_parameters(graph, false);
    sbp_text text = sbp_text_of("%s parameters", sbp_count_text(all).text);
    if (active < all)
        sbp_text_add(&text, " (%s active%s", sbp_count_text(active).text,
                     trainable < all ? ", " : ")");
    if (trainable < all)
        sbp_text_add(&text, "%s%s trainable)", active < all ? "" : " (",
                     sbp_count_text(trainable).text);
    return text;
}

const sbp_tensor *sbp_graph_gates(const sbp_graph *graph)
{
    for (const sbp_tensor *t = graph->tensors.at; t < SBP_END(graph->tensors); t++)
        if (sbp_is_sparse(&t->sparsity))
            return t;
    return NULL;
}

int64_t sbp_graph_experts(const sbp_graph *graph)
{
    const sbp_tensor *gates = sbp_graph_gates(graph);
    return gates ? gates->shape.extent[gates->sparsity.dim] : 0;
}

static int64_t first_extent(const sbp_graph *graph, sbp_role role)
{
    for (const sbp_tensor *t = graph->tensors.at; t < SBP_END(graph->tensors); t++)
        for (int d = 0; d < t->shape.dims; d++)
            if (t->role[d] == role)
                return t->shape.extent[d];
    return 0;
}

int64_t sbp_graph_samples(const sbp_graph *graph)
{
    return first_extent(graph, SBP_ROLE_BATCH);
}

int64_t sbp_graph_sequence_length(const sbp_graph *graph)
{
    return first_extent(graph, SBP_ROLE_SEQUENCE);
}

double sbp_graph_op_flops(const sbp_graph *graph, const sbp_op *op, const sbp_shape *local)
{
    double flops = sbp_op_flops(op->def, op->rule, local, op->attr);
    for (int i = 0; i < op->rule->inputs; i++) {
        const sbp_tensor *input = &graph->tensors.at[op->tensor[i]];
        if (sbp_is_sparse(&input->sparsity))
            return flops * sbp_stored_share(&input->sparsity, &input->shape, &local[i]);
    }
    return flops;
}
