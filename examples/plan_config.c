/* Plans the config that it is given. It is C and C++ alike.
 *
 *     build/bin/plan_config configs/mt5_2x4.yaml
 */
#include <stdio.h>

#include "sbp/plan.h"

int main(int argc, char **argv)
{
    sbp_config *config = NULL;
    sbp_plan *plan = NULL;
    sbp_error err;
    if (argc != 2) {
        fputs("usage: plan_config CONFIG\n", stderr);
        return 2;
    }

    sbp_status status = sbp_config_create(&config, argv[1], &err);
    if (status == SBP_OK)
        status = sbp_plan_create(&plan, config, NULL, &err);
    if (status == SBP_OK)
        status = sbp_plan_write(stdout, plan, SBP_FORMAT_TEXT, &err);
    if (status != SBP_OK)
        fprintf(stderr, "%s\n", err.message);

    sbp_plan_free(plan);
    sbp_config_free(config);
    return status != SBP_OK;
}
