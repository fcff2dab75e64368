#include "planner/frameworks/framework.h"

extern const sbp_framework sbp_megatron;

static const sbp_framework own = {.name = "sbp", .title = "sbp", .has_own_attention = true};
static const sbp_framework *const frameworks[] = {&own, &sbp_megatron};

const sbp_framework *sbp_framework_at(int index)
{
    return index < SBP_COUNT(frameworks) ? frameworks[index] : NULL;
}

sbp_status sbp_framework_refuse(const sbp_request *request, const sbp_strategy *strategy,
                                sbp_error *err)
{
    const sbp_parallel parallel = sbp_parallel_of(request);
    return request->open.mesh && request->framework->refuse_meshes
               ? request->framework->refuse_meshes(request, strategy, err)
               : sbp_framework_check(request, &parallel, strategy, err);
}
