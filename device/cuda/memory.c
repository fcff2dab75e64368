/* A GPU's memory, and copies to, from and inside it. */
#include <limits.h>

#include "device/cuda/cuda.h"

static void capacity(const sbp_device *dev, int64_t *total_bytes, int64_t *used_bytes)
{
    size_t unused = 0;
    size_t total = 0;
    sbp_cuda_note(dev, cudaMemGetInfo(&unused, &total), "asking for its memory");
    *total_bytes = (int64_t)total;
    *used_bytes = (int64_t)(total - unused);
}

static sbp_status alloc(void **out, const sbp_device *dev, size_t size_bytes, sbp_error *err)
{
    int64_t total = 0;
    int64_t used = 0;
    *out = NULL;
    cudaError_t code = size_bytes ? cudaMalloc(out, size_bytes) : cudaSuccess;
    if (code == cudaSuccess)
        return SBP_OK;
    cudaGetLastError(); /* or the next launch would report it */
    capacity(dev, &total, &used);
    return SBP_FAIL(err, SBP_ERR_NOMEM,
                    "cannot allocate %s on GPU %d, which has %s free of %s: %s; see what else "
                    "nvidia-smi shows on it, or plan for less with cluster.memory",
                    sbp_bytes_text((int64_t)size_bytes).text, sbp_cuda_of(dev)->number,
                    sbp_bytes_text(total - used).text, sbp_bytes_text(total).text,
                    cudaGetErrorString(code));
}

static void release(void *memory)
{
    cudaFree(memory);
}

static sbp_status alloc_staging(void **out, const sbp_device *dev, size_t size_bytes,
                                sbp_error *err)
{
    (void)dev;
    cudaError_t code = cudaMallocHost(out, size_bytes ? size_bytes : 1);
    if (code == cudaSuccess)
        return SBP_OK;
    cudaGetLastError();
    return SBP_FAIL(err, SBP_ERR_NOMEM, "cannot lock %s of the host's memory for the GPU: %s",
                    sbp_bytes_text((int64_t)size_bytes).text, cudaGetErrorString(code));
}

static void release_staging(void *memory)
{
    cudaFreeHost(memory);
}

static bool reaches(const sbp_device *dev, const void *memory)
{
    struct cudaPointerAttributes about;
    return cudaPointerGetAttributes(&about, memory) == cudaSuccess &&
           (about.type == cudaMemoryTypeManaged ||
            (about.type == cudaMemoryTypeDevice && about.device == sbp_cuda_of(dev)->number));
}

static void stage(const sbp_device *dev, void *to, const void *from, size_t size_bytes,
                  bool to_host)
{
    if (size_bytes)
        sbp_cuda_queued(dev,
                        cudaMemcpyAsync(to, from, size_bytes,
                                        to_host ? cudaMemcpyDeviceToHost : cudaMemcpyHostToDevice,
                                        sbp_cuda_of(dev)->compute.stream),
                        "a copy to or from the host");
}

/* A copy with ordinary memory blocks until the stream is empty, so the wait that can time out comes
 * first. */
static void copy_now(const sbp_device *dev, void *to, const void *from, size_t size_bytes,
                     bool to_host)
{
    sbp_cuda *cuda = sbp_cuda_of(dev);
    cuda->wait(cuda->waiter, NULL);
    stage(dev, to, from, size_bytes, to_host);
    sbp_cuda_note(dev, cudaStreamSynchronize(cuda->compute.stream), "waiting for a copy");
}

static void upload(const sbp_device *dev, void *to, const void *host, size_t size_bytes)
{
    copy_now(dev, to, host, size_bytes, false);
}

static void download(const sbp_device *dev, void *host, const void *from, size_t size_bytes)
{
    copy_now(dev, host, from, size_bytes, true);
}

static void zero(const sbp_device *dev, void *memory, size_t size_bytes)
{
    if (size_bytes)
        sbp_cuda_queued(dev,
                        cudaMemsetAsync(memory, 0, size_bytes, sbp_cuda_of(dev)->compute.stream),
                        "clearing memory");
}

static size_t extent_from_end(const sbp_shard *shard, int back)
{
    return back < shard->shape.dims ? (size_t)shard->shape.extent[shard->shape.dims - 1 - back] : 1;
}

/* The copy engines take three dimensions at once, as long as a row's pitch fits an int. */
static void copy(const sbp_device *dev, void *to, const void *from, const sbp_region_copy *wanted)
{
    sbp_flat_copy flat = sbp_copy_flatten(wanted->region, wanted->to, wanted->from);
    size_t width = (size_t)wanted->element_bytes;
    size_t to_pitch = extent_from_end(&flat.to, 0) * width;
    size_t from_pitch = extent_from_end(&flat.from, 0) * width;
    struct cudaExtent block = {.width = extent_from_end(&flat.region, 0) * width,
                               .height = extent_from_end(&flat.region, 1),
                               .depth = extent_from_end(&flat.region, 2)};
    if (to_pitch > INT_MAX || from_pitch > INT_MAX)
        block.height = block.depth = 1;
    int64_t rows_each = (int64_t)(block.height * block.depth);
    for (int64_t row = 0, rows = sbp_shard_rows(&flat.region); row < rows; row += rows_each) {
        char *target =
            (char *)to + sbp_shard_row_offset(&flat.region, &flat.to, row) * wanted->element_bytes;
        char *source = (char *)from +
                       sbp_shard_row_offset(&flat.region, &flat.from, row) * wanted->element_bytes;
        const struct cudaMemcpy3DParms parameters = {
            .srcPtr = {.ptr = source,
                       .pitch = from_pitch,
                       .xsize = from_pitch,
                       .ysize = extent_from_end(&flat.from, 1)},
            .dstPtr = {.ptr = target,
                       .pitch = to_pitch,
                       .xsize = to_pitch,
                       .ysize = extent_from_end(&flat.to, 1)},
            .extent = block,
            .kind = cudaMemcpyDeviceToDevice};
        sbp_cuda_queued(dev,
                        rows_each == 1
                            ? cudaMemcpyAsync(target, source, block.width, cudaMemcpyDeviceToDevice,
                                              sbp_cuda_of(dev)->compute.stream)
                            : cudaMemcpy3DAsync(&parameters, sbp_cuda_of(dev)->compute.stream),
                        "packing");
    }
}

void sbp_cuda_bind_memory(sbp_device *table)
{
    table->alloc = alloc;
    table->release = release;
    table->alloc_staging = alloc_staging;
    table->release_staging = release_staging;
    table->capacity = capacity;
    table->reaches = reaches;
    table->upload = upload;
    table->download = download;
    table->stage = stage;
    table->zero = zero;
    table->copy = copy;
}
