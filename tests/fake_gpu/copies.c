/* Copies and fills. */
#include <limits.h>
#include <stdint.h>
#include <string.h>

#include "tests/fake_gpu/fake.h"

static char *row_of(const struct cudaPitchedPtr *side, size_t plane, size_t row)
{
    return (char *)side->ptr + (plane * side->ysize + row) * side->pitch;
}

static bool copy(void *work)
{
    const struct cudaMemcpy3DParms *p = work;
    for (size_t plane = 0; plane < p->extent.depth; plane++)
        for (size_t row = 0; row < p->extent.height; row++)
            memcpy(row_of(&p->dstPtr, plane, row), row_of(&p->srcPtr, plane, row), p->extent.width);
    return true;
}

static bool check_side(const struct cudaPitchedPtr *side, struct cudaExtent extent, bool on_device)
{
    if (extent.width > side->pitch || extent.height > side->ysize)
        return fake_violation("a copy: its block is larger than its pitches");
    if (!on_device)
        return !fake_is_device_address(side->ptr) ||
               fake_violation("a copy: a device pointer where a host pointer belongs");
    size_t last_row = ((extent.depth - 1) * side->ysize + extent.height - 1) * side->pitch;
    return fake_on_device(side->ptr, last_row + extent.width, "a copy");
}

static cudaError_t queue_copy(const struct cudaMemcpy3DParms *p, cudaStream_t stream)
{
    if (!p->extent.width || !p->extent.height || !p->extent.depth)
        return cudaSuccess;
    if (!check_side(&p->srcPtr, p->extent, p->kind != cudaMemcpyHostToDevice) ||
        !check_side(&p->dstPtr, p->extent, p->kind != cudaMemcpyDeviceToHost))
        return cudaErrorInvalidValue;
    if (p->kind != cudaMemcpyDeviceToDevice) /* with pageable memory, the real call may wait */
        fake_gpu.stalls +=
            !fake_is_pinned(p->kind == cudaMemcpyHostToDevice ? p->srcPtr.ptr : p->dstPtr.ptr);
    fake_gpu.copies++;
    fake_enqueue(stream, copy, p, sizeof *p);
    return cudaSuccess;
}

cudaError_t cudaMemcpy3DAsync(const struct cudaMemcpy3DParms *p, cudaStream_t stream)
{
    if ((p->srcPtr.pitch > INT_MAX || p->dstPtr.pitch > INT_MAX) &&
        !fake_violation("a copy: its pitch is above the device's greatest"))
        return cudaErrorInvalidPitchValue;
    return queue_copy(p, stream);
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size_bytes, enum cudaMemcpyKind kind,
                            cudaStream_t stream)
{
    return queue_copy(
        &(struct cudaMemcpy3DParms){
            .srcPtr = {.ptr = (void *)from, .pitch = size_bytes, .xsize = size_bytes, .ysize = 1},
            .dstPtr = {.ptr = to, .pitch = size_bytes, .xsize = size_bytes, .ysize = 1},
            .extent = {.width = size_bytes, .height = 1, .depth = 1},
            .kind = kind},
        stream);
}

typedef struct {
    void *memory;
    int value;
    size_t size_bytes;
} filling;

static bool fill(void *work)
{
    const filling *f = work;
    memset(f->memory, f->value, f->size_bytes);
    return true;
}

cudaError_t cudaMemsetAsync(void *memory, int value, size_t size_bytes, cudaStream_t stream)
{
    if (!fake_on_device(memory, size_bytes, "cudaMemsetAsync"))
        return cudaErrorInvalidValue;
    fake_gpu.copies++;
    fake_enqueue(stream, fill,
                 &(filling){.memory = memory, .value = value, .size_bytes = size_bytes},
                 sizeof(filling));
    return cudaSuccess;
}
