/* Prints the page, or with an argument the plan file, of a graph whose names try to be code. */
#include <stdio.h>

#include "sbp/plan.h"

int main(int argc, char **argv)
{
    static const char *const names[] = {"</script><script>window.hacked=1</script>",
                                        "<img src=x onerror=\"window.hacked=1\">", "__proto__",
                                        "<!-- /* data */ &amp; \\ \"é\"\n\xe2\x80\xa8 x"};
    sbp_graph *g = NULL;
    sbp_config *config = NULL;
    sbp_plan *plan = NULL;
    sbp_error err;
    (void)argv;
    if (sbp_graph_create(&g, &err) || sbp_config_create(&config, NULL, &err) ||
        sbp_config_set(config, "cluster", "{device: h100, nodes: 1, devices_per_node: 4}", &err) ||
        sbp_config_set(config, "parallel", "{mesh: 4, strategy: fsdp}", &err))
        return 1;
    int x = sbp_graph_input(g, &(sbp_tensor_spec){.name = names[2],
                                                  .dtype = SBP_BF16,
                                                  .shape = {2, {8, 6}},
                                                  .role = {SBP_ROLE_BATCH}});
    int w = sbp_graph_parameter(
        g, &(sbp_tensor_spec){.name = names[3], .dtype = SBP_BF16, .shape = {2, {6, 6}}});
    x = sbp_graph_op(
        g, &(sbp_op_spec){.type = "matmul", .name = names[0], .inputs = 2, .input = {x, w}});
    sbp_graph_minimize(
        g, sbp_graph_op(
               g, &(sbp_op_spec){.type = "sum", .name = names[1], .inputs = 1, .input = {x}}));
    sbp_status status = sbp_plan_create(&plan, config, g, &err);
    if (status == SBP_OK)
        status = argc > 1 ? sbp_plan_write(stdout, plan, SBP_FORMAT_JSON, &err)
                          : sbp_plan_write_html(stdout, plan, &err);
    if (status != SBP_OK)
        fprintf(stderr, "%s\n", err.message);
    sbp_plan_free(plan);
    sbp_config_free(config);
    sbp_graph_free(g);
    return status != SBP_OK;
}
