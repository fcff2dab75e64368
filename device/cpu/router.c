/* A router, a token at a time. */
#include "device/cpu/cpu.h"
#include "device/cpu/math.h"

SBP_INLINE float sbp_load(const void *data, sbp_dtype dtype, int64_t index)
{
    (void)dtype;
    return ((const float *)data)[index];
}

SBP_INLINE void sbp_store(void *data, sbp_dtype dtype, int64_t index, float value)
{
    (void)dtype;
    ((float *)data)[index] = value;
}

#include "device/router.h"

SBP_VECTORISED static void run_token(const sbp_router_work *work, int64_t token)
{
    sbp_router_run(work, SBP_FP32, token);
}

void sbp_cpu_router(SBP_CPU, const sbp_router_work *work)
{
    SBP_EACH(token, work->tokens, 8 * work->tokens * work->experts, run_token(work, token));
}
