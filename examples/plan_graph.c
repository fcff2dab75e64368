/* Plans a hand-built two-layer perceptron on eight A100s.
 *
 *     build/bin/plan_graph
 */
#include <stdio.h>

#include "sbp/plan.h"

enum { SAMPLES = 2048, WIDTH = 8192, HIDDEN = 32768 };

static void build_perceptron(sbp_graph *g)
{
    int x = sbp_graph_input(
        g, &(sbp_tensor_spec){"x", SBP_BF16, {2, {SAMPLES, WIDTH}}, {SBP_ROLE_BATCH}});
    int w1 = sbp_graph_parameter(
        g, &(sbp_tensor_spec){
               "w1", SBP_BF16, {2, {WIDTH, HIDDEN}}, {SBP_ROLE_NONE, SBP_ROLE_FEED_FORWARD}});
    int w2 = sbp_graph_parameter(
        g, &(sbp_tensor_spec){"w2", SBP_BF16, {2, {HIDDEN, WIDTH}}, {SBP_ROLE_FEED_FORWARD}});
    int up = sbp_graph_op(g, &(sbp_op_spec){"matmul", "up", .inputs = 2, .input = {x, w1}});
    int act = sbp_graph_op(g, &(sbp_op_spec){"gelu", "act", .inputs = 1, .input = {up}});
    int down = sbp_graph_op(g, &(sbp_op_spec){"matmul", "down", .inputs = 2, .input = {act, w2}});
    int square =
        sbp_graph_op(g, &(sbp_op_spec){"mul", "square", .inputs = 2, .input = {down, down}});
    sbp_graph_minimize(
        g, sbp_graph_op(g, &(sbp_op_spec){"sum", "loss", .inputs = 1, .input = {square}}));
}

int main(void)
{
    sbp_graph *graph = NULL;
    sbp_config *config = NULL;
    sbp_plan *plan = NULL;
    sbp_error err;

    sbp_status status = sbp_graph_create(&graph, &err);
    if (status == SBP_OK) {
        build_perceptron(graph); /* a mistake in it would surface in sbp_plan_create() */
        status = sbp_config_create(&config, NULL, &err);
    }
    if (status == SBP_OK)
        status = sbp_config_set(config, "cluster.device", "a100-80gb", &err);
    if (status == SBP_OK)
        status = sbp_config_set(config, "parallel.mesh", "[2, 4]", &err);
    if (status == SBP_OK)
        status = sbp_plan_create(&plan, config, graph, &err);
    if (status == SBP_OK)
        status = sbp_plan_write(stdout, plan, SBP_FORMAT_TEXT, &err);
    if (status != SBP_OK)
        fprintf(stderr, "%s\n", err.message);

    sbp_plan_free(plan);
    sbp_config_free(config);
    sbp_graph_free(graph);
    return status != SBP_OK;
}
