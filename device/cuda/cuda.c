/* Opens a GPU, and puts its tables together. */
#include "device/cuda/cuda.h"

#include <nvtx3/nvToolsExt.h>
#include <stdio.h>

enum { OLDEST_CAPABILITY = 8 }; /* Ampere: the first with bf16 and these tensor-core instructions */

static sbp_status count_gpus(int *count, sbp_error *err)
{
    int driver = 0;
    cudaError_t code = cudaGetDeviceCount(count);
    if (code == cudaSuccess && *count > 0)
        return SBP_OK;
    if (code != cudaErrorInsufficientDriver && code != cudaErrorStubLibrary)
        return SBP_BAD_INPUT(
            err, "no GPU can be used here: %s; check nvidia-smi and CUDA_VISIBLE_DEVICES",
            cudaGetErrorString(code == cudaSuccess ? cudaErrorNoDevice : code));
    if (cudaDriverGetVersion(&driver) != cudaSuccess || driver == 0)
        return SBP_BAD_INPUT(err, "no GPU can be used here: there is no NVIDIA driver; install "
                                  "one, or give the container its GPUs");
    return SBP_BAD_INPUT(err,
                         "no GPU can be used here: the NVIDIA driver is for CUDA %d.%d, and this "
                         "was built with %d.%d; update the driver, or build with an older toolkit",
                         driver / 1000, driver % 1000 / 10, CUDART_VERSION / 1000,
                         CUDART_VERSION % 1000 / 10);
}

sbp_status sbp_cuda_probe(sbp_error *err)
{
    int count = 0;
    return count_gpus(&count, err);
}

/* A failure here is no SBP_ERR_COMM, since the ranks can still agree on it. */
static sbp_status start(sbp_cuda *cuda, int wanted, sbp_error *err)
{
    int count = 0;
    struct cudaDeviceProp about;
    SBP_TRY(count_gpus(&count, err));
    cudaError_t code = wanted >= 0 ? cudaSetDevice(wanted % count) : cudaSuccess;
    if (!code)
        code = cudaGetDevice(&cuda->number);
    if (!code)
        code = cudaGetDeviceProperties(&about, cuda->number);
    if (!code)
        code = cudaDeviceGetPCIBusId(cuda->bus_id, sizeof cuda->bus_id, cuda->number);
    if (!code && about.major < OLDEST_CAPABILITY)
        return SBP_BAD_INPUT(err,
                             "GPU %d, %s, has compute capability %d.%d, and the kernels need %d.0",
                             cuda->number, about.name, about.major, about.minor, OLDEST_CAPABILITY);
    if (code)
        return SBP_FAIL(err, code == cudaErrorMemoryAllocation ? SBP_ERR_NOMEM : SBP_ERR_INPUT,
                        "cannot start GPU %d: %s; see what else nvidia-smi shows on it",
                        wanted >= 0 ? wanted % count : cuda->number, cudaGetErrorString(code));
    cuda->processors = about.multiProcessorCount;
    snprintf(cuda->name, sizeof cuda->name, "%s", about.name);
    return SBP_OK;
}

/* Without a profiler, these return at once. */
static void mark(const sbp_device *dev, const char *name)
{
    (void)dev;
    if (name)
        nvtxRangePushA(name);
    else
        nvtxRangePop();
}

static void bind(sbp_cuda *cuda, sbp_dtype dtype)
{
    sbp_device *table = &cuda->typed[dtype].table;
    cuda->typed[dtype].cuda = cuda;
    table->gpu = cuda->name;
    table->dtype = dtype;
    table->stream = cuda->compute.stream;
    table->mark = mark;
    table->gemm = sbp_cuda_gemm;
    for (int t = 0; t < SBP_FLOAT_TYPES; t++)
        table->of_type[t] = &cuda->typed[t].table;
    sbp_cuda_bind_memory(table);
    sbp_cuda_bind_elementwise(table);
    sbp_cuda_bind_norms(table);
    sbp_cuda_bind_gated(table);
    sbp_cuda_bind_broadcast(table);
    sbp_cuda_bind_moves(table);
    sbp_cuda_bind_rotary(table);
    sbp_cuda_bind_router(table);
    sbp_cuda_bind_loss(table);
    sbp_cuda_bind_tables(table);
    sbp_cuda_bind_optimizer(table);
    sbp_cuda_bind_adafactor(table);
    sbp_cuda_bind_attention(table);
}

sbp_status sbp_cuda_open(sbp_cuda **out, sbp_arena *arena, int wanted, sbp_error *err)
{
    sbp_cuda *cuda = *out = SBP_NEW(arena, sbp_cuda, 1);
    SBP_TRY(start(cuda, wanted, err));
    SBP_TRY(sbp_cuda_open_queue(&cuda->compute, arena, false, err));
    for (int t = 0; t < SBP_FLOAT_TYPES; t++)
        bind(cuda, (sbp_dtype)t);
    const sbp_device *dev = &cuda->typed[SBP_FP32].table;
    SBP_TRY(dev->alloc((void **)&cuda->partials, dev,
                       SBP_CUDA_PARTIAL_FLOATS * sizeof(float) + sizeof(unsigned), err));
    sbp_arena_defer(arena, dev->release, cuda->partials);
    cuda->finished_blocks = (unsigned *)(cuda->partials + SBP_CUDA_PARTIAL_FLOATS);
    dev->zero(dev, cuda->finished_blocks, sizeof(unsigned));
    return sbp_cuda_open_blas(cuda, arena, err);
}
