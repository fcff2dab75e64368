/* Device memory is one mapping. Its start can be read only while queued work runs; guarding all of
 * it would cost time for each page at each wait. */
#include <sanitizer/asan_interface.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "tests/fake_gpu/fake.h"

#define POOL_BYTES ((size_t)16 << 30)

enum { ALIGNMENT = 256, GUARDED_BYTES = 1 << 20, MOST_SOILED = 1 << 20 };

typedef struct block {
    char *start;
    size_t size_bytes;
    struct block *next; /* at a higher address */
} block;

fake_gpu_state fake_gpu = {.gpus = 8};
static char *pool;

static block *blocks;

bool fake_violation(const char *format, ...)
{
    va_list args;
    va_start(args, format);
    if (!fake_gpu.violation[0])
        vsnprintf(fake_gpu.violation, sizeof fake_gpu.violation, format, args);
    va_end(args);
    if (fake_gpu.tolerant)
        return false;
    fprintf(stderr, "GPU stand-in: %s\n", fake_gpu.violation);
    abort();
}

void *fake_new(size_t size_bytes)
{
    void *memory = calloc(1, size_bytes);
    if (!memory)
        abort();
    return memory;
}

void fake_expose_memory(bool exposed)
{
    if (pool && mprotect(pool, GUARDED_BYTES, exposed ? PROT_READ | PROT_WRITE : PROT_NONE) != 0)
        abort();
}

bool fake_is_device_address(const void *memory)
{
    return pool && (uintptr_t)memory - (uintptr_t)pool < POOL_BYTES;
}

bool fake_on_device(const void *memory, size_t size_bytes, const char *what)
{
    if (!fake_is_device_address(memory))
        return fake_violation("%s: a host pointer where a device pointer belongs", what);
    for (const block *b = blocks; b; b = b->next) {
        size_t offset = (uintptr_t)memory - (uintptr_t)b->start;
        if (offset < b->size_bytes && size_bytes <= b->size_bytes - offset)
            return true;
    }
    return fake_violation("%s: %zu bytes reach outside their allocation", what, size_bytes);
}

static size_t padded(size_t size_bytes)
{
    return (size_bytes / ALIGNMENT + 2) * ALIGNMENT;
}

/* The first gap that is large enough. New memory starts with all bits set, which is NaN. */
cudaError_t cudaMalloc(void **out, size_t size_bytes)
{
    if (!pool)
        pool = mmap(NULL, POOL_BYTES, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (pool == MAP_FAILED)
        abort();
    char *start = pool;
    block **link = &blocks;
    for (; *link && (size_t)((*link)->start - start) < padded(size_bytes); link = &(*link)->next)
        start = (*link)->start + padded((*link)->size_bytes);
    if (size_bytes > POOL_BYTES || (size_t)(start - pool) + padded(size_bytes) > POOL_BYTES)
        return cudaErrorMemoryAllocation;
    block *made = fake_new(sizeof *made);
    *made = (block){start, size_bytes, *link};
    *link = made;

    ASAN_POISON_MEMORY_REGION(start, padded(size_bytes));
    ASAN_UNPOISON_MEMORY_REGION(start, size_bytes);
    fake_expose_memory(true);
    memset(start, 0xff, size_bytes < MOST_SOILED ? size_bytes : MOST_SOILED);
    fake_expose_memory(false);
    fake_gpu.allocations++;
    *out = start;
    return cudaSuccess;
}

/* Like the real one it waits for all streams, and so hangs on a stuck collective. */
cudaError_t cudaFree(void *memory)
{
    block **link = &blocks;
    while (*link && (*link)->start != memory)
        link = &(*link)->next;
    block *found = *link;
    if (!found)
        return !memory || fake_violation("cudaFree: not an allocation") ? cudaSuccess
                                                                        : cudaErrorInvalidValue;
    cudaDeviceSynchronize();
    ASAN_POISON_MEMORY_REGION(found->start, found->size_bytes);
    *link = found->next;
    free(found);
    fake_gpu.allocations--;
    return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t *unused, size_t *total)
{
    *unused = *total = POOL_BYTES;
    for (const block *b = blocks; b; b = b->next)
        *unused -= b->size_bytes;
    return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *out, const void *memory)
{
    *out = (struct cudaPointerAttributes){
        .type = fake_is_device_address(memory) ? cudaMemoryTypeDevice : cudaMemoryTypeUnregistered,
        .device = fake_gpu.device};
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
