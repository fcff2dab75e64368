/* The GPUs that the stand-in claims to have. */
#include <stdio.h>
#include <stdlib.h>

#include "tests/fake_gpu/fake.h"

/* With only two multiprocessors, small tensors make kernels stride over their grids. */
cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *out, int device)
{
    (void)device;
    const char *name = getenv("SBP_FAKE_NAME");
    *out = (struct cudaDeviceProp){.major = 8, .multiProcessorCount = 2};
    snprintf(out->name, sizeof out->name, "%s", name ? name : "Stand-in A100-SXM4-40GB");
    return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int *version)
{
    *version = CUDART_VERSION;
    return cudaSuccess;
}

cudaError_t cudaGetLastError(void)
{
    return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int *count)
{
    const char *given = getenv("SBP_FAKE_GPUS");
    *count = fake_gpu.gpus = given ? (int)strtol(given, NULL, 10) : fake_gpu.gpus;
    return *count ? cudaSuccess : cudaErrorNoDevice;
}

cudaError_t cudaSetDevice(int device)
{
    if (device < 0 || device >= fake_gpu.gpus)
        return cudaErrorInvalidDevice;
    fake_gpu.device = device;
    return cudaSuccess;
}

cudaError_t cudaGetDevice(int *device)
{
    *device = fake_gpu.device;
    return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char *out, int size, int device)
{
    snprintf(out, (size_t)size, "0000:%02x:00.0", device);
    return cudaSuccess;
}

const char *cudaGetErrorString(cudaError_t code)
{
    return code == cudaErrorNoDevice           ? "no CUDA-capable device is detected"
           : code == cudaErrorMemoryAllocation ? "out of memory"
                                               : fake_gpu.violation;
}
