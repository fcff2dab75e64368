/* A caller's own type of op. */
#include "formats/op_text.h"
#include "libsbp/graph.h"

static sbp_status define(sbp_graph *graph, const sbp_op_definition *given, sbp_error *err)
{
    const sbp_op_def *parsed = NULL;
    sbp_attrs attrs;
    if (!given->type || !*given->type || !sbp_is_utf8(given->type, strlen(given->type)) ||
        !given->rule)
        return SBP_BAD_INPUT(err, "a definition needs a type, in UTF-8, and a rule");
    if (sbp_name_find(&graph->defined, given->type) ||
        sbp_op_find(&parsed, given->type, NULL) == SBP_OK)
        return SBP_BAD_INPUT(err, "there is an op of this type already; give yours another");
    const char *type = sbp_print(graph->arena, "%s", given->type);
    SBP_TRY(sbp_op_parse(&parsed, &attrs, graph->arena, type, given->rule, err));
    sbp_op_def *def = SBP_COPY(graph->arena, parsed, 1);
    sbp_op_definition kernels = *given;
    kernels.type = kernels.rule = NULL;
    def->given = SBP_COPY(graph->arena, &kernels, 1);
    def->is_elementwise &= !given->forward; /* a kernel of its own is fused with none */
    *sbp_name_slot(&graph->defined, type) = def;
    return SBP_OK;
}

void sbp_graph_define(sbp_graph *graph, const sbp_op_definition *definition)
{
    if (graph->error.status != SBP_OK)
        return;
    sbp_status status;
    SBP_GUARD(status, graph->arena, &graph->error, define(graph, definition, &graph->error));
    sbp_error_at(definition->type, status, &graph->error);
}
