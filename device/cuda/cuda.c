#include "device/cuda/cuda.h"

#include <cublas_v2.h>
#include <limits.h>

sbp_status sbp_cuda_check(cudaError_t code, const char *what, sbp_error *err)
{
    return code == cudaSuccess ? SBP_OK
                               : SBP_FAIL(err, SBP_ERR_COMM, "CUDA failed in %s: %s", what,
                                          cudaGetErrorString(code));
}

static sbp_cuda *self(const sbp_device *dev)
{
    return (sbp_cuda *)dev;
}

static void note(const sbp_device *dev, cudaError_t code, const char *what)
{
    if (self(dev)->failure.status == SBP_OK)
        sbp_cuda_check(code, what, &self(dev)->failure);
}

static sbp_status alloc(void **out, const sbp_device *dev, size_t size_bytes, sbp_error *err)
{
    (void)dev;
    *out = NULL;
    cudaError_t code = size_bytes ? cudaMalloc(out, size_bytes) : cudaSuccess;
    if (code != cudaSuccess)
        return SBP_FAIL(err, SBP_ERR_NOMEM, "cannot allocate %s on the GPU: %s",
                        sbp_bytes_text((int64_t)size_bytes).text, cudaGetErrorString(code));
    return SBP_OK;
}

static void release(void *memory)
{
    cudaFree(memory);
}

static void capacity(const sbp_device *dev, int64_t *total_bytes, int64_t *used_bytes)
{
    size_t unused = 0;
    size_t total = 0;
    note(dev, cudaMemGetInfo(&unused, &total), "asking for its memory");
    *total_bytes = (int64_t)total;
    *used_bytes = (int64_t)(total - unused);
}

static bool reaches(const sbp_device *dev, const void *memory)
{
    struct cudaPointerAttributes about;
    return cudaPointerGetAttributes(&about, memory) == cudaSuccess &&
           about.type != cudaMemoryTypeUnregistered &&
           (about.type != cudaMemoryTypeDevice || about.device == self(dev)->number);
}

/* The host's memory is its own again when this returns. */
static void cross(const sbp_device *dev, void *to, const void *from, size_t size_bytes,
                  enum cudaMemcpyKind kind)
{
    if (size_bytes)
        note(dev, cudaMemcpyAsync(to, from, size_bytes, kind, self(dev)->stream),
             "a copy to or from the host");
    note(dev, cudaStreamSynchronize(self(dev)->stream), "waiting for a copy");
}

static void upload(const sbp_device *dev, void *to, const void *host, size_t size_bytes)
{
    cross(dev, to, host, size_bytes, cudaMemcpyHostToDevice);
}

static void download(const sbp_device *dev, void *host, const void *from, size_t size_bytes)
{
    cross(dev, host, from, size_bytes, cudaMemcpyDeviceToHost);
}

static void zero(const sbp_device *dev, void *memory, size_t size_bytes)
{
    if (size_bytes)
        note(dev, cudaMemsetAsync(memory, 0, size_bytes, self(dev)->stream), "clearing memory");
}

static size_t extent_from_end(const sbp_shard *shard, int back)
{
    return back < shard->shape.dims ? (size_t)shard->shape.extent[shard->shape.dims - 1 - back] : 1;
}

/* The copy engines take three dimensions at once, as long as a row's pitch fits an int. */
static void copy(const sbp_device *dev, void *to, const void *from, const sbp_region_copy *wanted)
{
    sbp_flat_copy flat = sbp_copy_flatten(wanted);
    size_t width = (size_t)wanted->element_bytes;
    size_t to_pitch = extent_from_end(&flat.to, 0) * width;
    size_t from_pitch = extent_from_end(&flat.from, 0) * width;
    struct cudaExtent block = {extent_from_end(&flat.region, 0) * width,
                               extent_from_end(&flat.region, 1), extent_from_end(&flat.region, 2)};
    if (to_pitch > INT_MAX || from_pitch > INT_MAX)
        block.height = block.depth = 1;
    int64_t rows_each = (int64_t)(block.height * block.depth);
    for (int64_t row = 0, rows = sbp_shard_rows(&flat.region); row < rows; row += rows_each) {
        char *target =
            (char *)to + sbp_shard_row_offset(&flat.region, &flat.to, row) * wanted->element_bytes;
        char *source = (char *)from +
                       sbp_shard_row_offset(&flat.region, &flat.from, row) * wanted->element_bytes;
        const struct cudaMemcpy3DParms parameters = {
            .srcPtr = {source, from_pitch, from_pitch, extent_from_end(&flat.from, 1)},
            .dstPtr = {target, to_pitch, to_pitch, extent_from_end(&flat.to, 1)},
            .extent = block,
            .kind = cudaMemcpyDeviceToDevice};
        note(dev,
             rows_each == 1 ? cudaMemcpyAsync(target, source, block.width, cudaMemcpyDeviceToDevice,
                                              self(dev)->stream)
                            : cudaMemcpy3DAsync(&parameters, self(dev)->stream),
             "packing");
    }
}

/* cuBLAS is column-major, so it computes the transpose: c^T = b^T a^T. */
static cublasStatus_t multiply(sbp_cuda *cuda, const sbp_gemm *g)
{
    cudaDataType type = g->dtype == SBP_FP16   ? CUDA_R_16F
                        : g->dtype == SBP_BF16 ? CUDA_R_16BF
                                               : CUDA_R_32F;
    float beta = g->adds ? 1.0F : 0.0F;
    cublasStatus_t code = cuda->blas ? CUBLAS_STATUS_SUCCESS : cublasCreate(&cuda->blas);
    if (code == CUBLAS_STATUS_SUCCESS)
        code = cublasSetStream(cuda->blas, cuda->stream);
    if (code != CUBLAS_STATUS_SUCCESS || g->m == 0 || g->n == 0)
        return code;
    return cublasGemmEx(cuda->blas, g->b.transposed ? CUBLAS_OP_T : CUBLAS_OP_N,
                        g->a.transposed ? CUBLAS_OP_T : CUBLAS_OP_N, (int)g->n, (int)g->m,
                        (int)g->k, &g->scale, g->b.data, type, (int)sbp_max(1, g->b.stride),
                        g->a.data, type, (int)sbp_max(1, g->a.stride), &beta, g->c.data, type,
                        (int)g->c.stride, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT);
}

static void gemm(const sbp_device *dev, const sbp_gemm *g)
{
    cublasStatus_t code = multiply(self(dev), g);
    if (code != CUBLAS_STATUS_SUCCESS && self(dev)->failure.status == SBP_OK)
        sbp_error_set(&self(dev)->failure, SBP_ERR_COMM, "cuBLAS failed: %s",
                      cublasGetStatusString(code));
}

static void close_cuda(void *resource)
{
    sbp_cuda *cuda = resource;
    if (cuda->blas)
        cublasDestroy(cuda->blas);
    cudaStreamDestroy(cuda->stream);
}

static cudaError_t start(sbp_cuda *cuda, int wanted)
{
    int count = 0;

    cudaError_t code = cudaGetDeviceCount(&count);
    if (code != cudaSuccess || count == 0)
        return code != cudaSuccess ? code : cudaErrorNoDevice;
    code = wanted >= 0 ? cudaSetDevice(wanted % count) : code;
    code = code ? code : cudaGetDevice(&cuda->number);
    code = code ? code : cudaDeviceGetPCIBusId(cuda->bus_id, sizeof cuda->bus_id, cuda->number);
    return code ? code : cudaStreamCreateWithFlags(&cuda->stream, cudaStreamNonBlocking);
}

sbp_status sbp_cuda_open(sbp_cuda **out, sbp_arena *arena, int wanted, sbp_error *err)
{
    sbp_cuda *cuda = *out = SBP_NEW(arena, sbp_cuda, 1);
    cuda->table = (sbp_device){.has_half = true,
                               .alloc = alloc,
                               .release = release,
                               .capacity = capacity,
                               .reaches = reaches,
                               .upload = upload,
                               .download = download,
                               .zero = zero,
                               .copy = copy,
                               .gemm = gemm};
    cudaError_t code = start(cuda, wanted);
    if (code != cudaSuccess)
        return SBP_BAD_INPUT(err,
                             "NCCL needs a GPU, and none can be used here: %s; check nvidia-smi, "
                             "or use the MPI transport",
                             cudaGetErrorString(code));

    sbp_arena_defer(arena, close_cuda, cuda);
    return SBP_OK;
}
