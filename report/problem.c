/* The solver's problem in the format of the IOPDDL contest, with every edge's table written out. */
#include "formats/file.h"
#include "formats/json/write.h"
#include "planner/plan.h"

/* Files reach gigabytes, and printf would take most of the time. */
static void put_number(FILE *out, int64_t value, bool first)
{
    char digits[24];
    size_t start = sizeof digits;
    do
        digits[--start] = (char)('0' + value % 10);
    while (value /= 10);
    if (!first)
        digits[--start] = ',';
    fwrite(digits + start, 1, sizeof digits - start, out);
}

static void write_nodes(sbp_json *json, const sbp_problem *problem)
{
    sbp_json_open(json, "nodes", '{');
    sbp_json_open(json, "intervals", '[');
    for (int u = 0; u < problem->nodes.count; u++)
        sbp_json_integers(json, NULL,
                          (int64_t[]){problem->nodes.at[u].begin, problem->nodes.at[u].end}, 2);
    sbp_json_close(json, ']');
    for (int usages = 0; usages < 2; usages++) {
        sbp_json_open(json, usages ? "usages" : "costs", '[');
        for (int u = 0; u < problem->nodes.count; u++) {
            const sbp_node *node = &problem->nodes.at[u];
            const int64_t *values = usages ? node->usage : node->cost;
            sbp_json_open(json, NULL, '[');
            for (int x = 0; x < node->choices; x++)
                put_number(json->file, values ? values[x] : 0, x == 0);
            sbp_json_close(json, ']');
        }
        sbp_json_close(json, ']');
    }
    sbp_json_close(json, '}');
}

static void write_edges(sbp_json *json, const sbp_problem *problem)
{
    sbp_json_open(json, "edges", '{');
    sbp_json_open(json, "nodes", '[');
    for (int e = 0; e < problem->edges.count; e++)
        sbp_json_integers(
            json, NULL, (int64_t[]){problem->edges.at[e].node[0], problem->edges.at[e].node[1]}, 2);
    sbp_json_close(json, ']');
    sbp_json_open(json, "costs", '[');
    for (int e = 0; e < problem->edges.count && !ferror(json->file); e++) {
        const sbp_edge *edge = &problem->edges.at[e];
        sbp_json_open(json, NULL, '[');
        for (int x = 0; x < problem->nodes.at[edge->node[0]].choices; x++)
            for (int y = 0; y < problem->nodes.at[edge->node[1]].choices; y++)
                put_number(json->file, sbp_edge_cost(edge, x, y), x == 0 && y == 0);
        sbp_json_close(json, ']');
    }
    sbp_json_close(json, ']');
    sbp_json_close(json, '}');
}

sbp_status sbp_plan_write_problem(FILE *out, const sbp_plan *plan, sbp_error *err)
{
    if (plan->found.problem.nodes.count == 0)
        return SBP_BAD_INPUT(
            err, "this plan was read and not solved here, so it has no problem to write");
    sbp_json json = {.file = out, .broken_depth = 4};
    sbp_json_open(&json, NULL, '{');
    sbp_json_open(&json, "problem", '{');
    sbp_json_string(&json, "name", plan->request.model->type);
    write_nodes(&json, &plan->found.problem);
    write_edges(&json, &plan->found.problem);
    if (plan->found.problem.usage_limit)
        sbp_json_integer(&json, "usage_limit", plan->found.problem.usage_limit);
    sbp_json_close(&json, '}');
    sbp_json_close(&json, '}');
    return sbp_file_finish(out, err);
}
