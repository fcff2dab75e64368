/* Streams, on which the host never runs so far ahead that a launch would block, and the
 * failures of what is put on them. */
#include "device/cuda/cuda.h"

sbp_status sbp_cuda_check(cudaError_t code, const char *what, sbp_error *err)
{
    return code == cudaSuccess ? SBP_OK
                               : SBP_FAIL(err, SBP_ERR_COMM, "CUDA failed in %s: %s", what,
                                          cudaGetErrorString(code));
}

void sbp_cuda_note(const sbp_device *dev, cudaError_t code, const char *what)
{
    sbp_cuda *cuda = sbp_cuda_of(dev);
    if (cuda->failure.status == SBP_OK)
        sbp_cuda_check(code, what, &cuda->failure);
}

static void destroy_event(void *event)
{
    cudaEventDestroy(event);
}

static void destroy_stream(void *stream)
{
    cudaStreamDestroy(stream);
}

sbp_status sbp_cuda_make_event(cudaEvent_t *out, sbp_arena *arena, sbp_error *err)
{
    cudaError_t code = cudaEventCreateWithFlags(out, cudaEventDisableTiming);
    if (code != cudaSuccess)
        return SBP_FAIL(err, SBP_ERR_NOMEM, "cannot make a CUDA event: %s",
                        cudaGetErrorString(code));
    sbp_arena_defer(arena, destroy_event, *out);
    return SBP_OK;
}

sbp_status sbp_cuda_open_queue(sbp_cuda_queue *out, sbp_arena *arena, bool is_urgent,
                               sbp_error *err)
{
    int lowest = 0;
    int highest = 0;
    cudaError_t code = cudaDeviceGetStreamPriorityRange(&lowest, &highest);
    if (code == cudaSuccess)
        code = cudaStreamCreateWithPriority(&out->stream, cudaStreamNonBlocking,
                                            is_urgent ? highest : lowest);
    if (code != cudaSuccess)
        return SBP_FAIL(err, SBP_ERR_NOMEM,
                        "cannot make a CUDA stream: %s; see what else nvidia-smi shows on the GPU",
                        cudaGetErrorString(code));
    sbp_arena_defer(arena, destroy_stream, out->stream);
    for (int lap = 0; lap < SBP_CUDA_LAPS; lap++)
        SBP_TRY(sbp_cuda_make_event(&out->lap_end[lap], arena, err));
    return SBP_OK;
}

void sbp_cuda_pace(sbp_cuda *cuda, sbp_cuda_queue *queue)
{
    if (++queue->launches % SBP_CUDA_LAP)
        return;
    cudaEvent_t oldest = queue->lap_end[queue->launches / SBP_CUDA_LAP % SBP_CUDA_LAPS];
    cuda->wait(cuda->waiter, oldest);
    sbp_cuda_note(&cuda->typed[SBP_FP32].table, cudaEventRecord(oldest, queue->stream),
                  "marking its stream");
}

void sbp_cuda_queued(const sbp_device *dev, cudaError_t code, const char *what)
{
    sbp_cuda *cuda = sbp_cuda_of(dev);
    sbp_cuda_note(dev, code, what);
    sbp_cuda_pace(cuda, &cuda->compute);
}
