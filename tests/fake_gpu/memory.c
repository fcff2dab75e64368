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

fake_gpu_state fake_gpu = {.nccl_version = NCCL_VERSION(2, 28, 0), .gpus = 8};
static char *pool;

static block *blocks, *pinned;

/* SBP_FAKE_MIB gives the memory, and SBP_FAKE_TAKEN_MIB a part of it that others take in secret. */
static size_t mib_from(const char *variable, size_t fallback_bytes)
{
    const char *given = getenv(variable);
    return given ? (size_t)strtol(given, NULL, 10) << 20 : fallback_bytes;
}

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

/* The first gap that is large enough; the guarded part is kept for what fits in it. New memory
 * starts with all bits set, which is NaN. */
cudaError_t cudaMalloc(void **out, size_t size_bytes)
{
    if (!pool)
        pool = mmap(NULL, POOL_BYTES, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (pool == MAP_FAILED)
        abort();
    char *start = pool + (size_bytes > GUARDED_BYTES ? GUARDED_BYTES : 0);
    block **link = &blocks;
    for (; *link && (*link)->start - start < (ptrdiff_t)padded(size_bytes); link = &(*link)->next)
        if ((*link)->start + padded((*link)->size_bytes) > start)
            start = (*link)->start + padded((*link)->size_bytes);
    if (size_bytes > POOL_BYTES ||
        (size_t)(start - pool) + padded(size_bytes) + mib_from("SBP_FAKE_TAKEN_MIB", 0) >
            mib_from("SBP_FAKE_MIB", POOL_BYTES))
        return cudaErrorMemoryAllocation;
    block *made = fake_new(sizeof *made);
    *made = (block){.start = start, .size_bytes = size_bytes, .next = *link};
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

cudaError_t cudaMallocHost(void **out, size_t size_bytes)
{
    block *made = fake_new(sizeof *made);
    *made = (block){.start = fake_new(size_bytes), .size_bytes = size_bytes, .next = pinned};
    pinned = made;
    *out = made->start;
    return cudaSuccess;
}

cudaError_t cudaFreeHost(void *memory)
{
    cudaDeviceSynchronize();
    for (block **link = &pinned; *link; link = &(*link)->next) {
        block *found = *link;
        if (found->start == memory) {
            *link = found->next;
            free(memory);
            free(found);
            return cudaSuccess;
        }
    }
    return fake_violation("cudaFreeHost: not an allocation") ? cudaSuccess : cudaErrorInvalidValue;
}

bool fake_is_pinned(const void *memory)
{
    for (const block *b = pinned; b; b = b->next)
        if ((uintptr_t)memory - (uintptr_t)b->start < b->size_bytes)
            return true;
    return false;
}

cudaError_t cudaMemGetInfo(size_t *unused, size_t *total)
{
    *unused = *total = mib_from("SBP_FAKE_MIB", POOL_BYTES);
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
