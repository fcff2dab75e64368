#include "tests/fake_gpu/threads.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

#include "tests/fake_gpu/fake.h"

enum {
    WARP = 32,
    MOST_THREADS = 1024,
    STACK_BYTES = 256 << 10,
    MOST_MET_BYTES = 48,
    SHARED_BY_DEFAULT = 48 << 10,
    MOST_SHARED = 99 << 10, /* the least among the GPUs that are supported */
    MOST_KERNELS = 128,
    MOST_COPIES = 128
};

typedef enum { READY, AT_WARP, AT_BARRIER, DONE } thread_state;

typedef struct {
    void *jump[5];
    thread_state state;
    fake_meeting kind;
    bool has_stack;
    int copies; /* under way */
} thread;

typedef struct {
    fake_launch launch;
    max_align_t call[4096 / sizeof(max_align_t)];
} kernel_call;

fake_thread_place fake_place;
static thread threads[MOST_THREADS], scheduler;
static struct {
    void *to;
    const void *from;
} copies[MOST_THREADS][MOST_COPIES];
static const kernel_call *running;
static int direction; /* from lane to lane */
static int turn;      /* of the two places where a warp's lanes leave their values */
static max_align_t met[2][(size_t)WARP * MOST_MET_BYTES / sizeof(max_align_t)];
static struct {
    const void *kernel;
    size_t size_bytes;
} granted[MOST_KERNELS];

/* The compiler's own jumps take nanoseconds; swapcontext makes a system call. */
#define UNCHECKED __attribute__((noinline, no_sanitize("address", "undefined")))

UNCHECKED static void jump_to(thread *to)
{
    __builtin_longjmp(to->jump, 1);
}

UNCHECKED static void change(thread *from, thread *to, const ucontext_t *fresh)
{
    if (__builtin_setjmp(from->jump))
        return;
    if (fresh)
        setcontext(fresh);
    jump_to(to);
}

static void resume(thread *from, unsigned index);

/* A lane hands over to the next of its warp, and the last to the scheduler. */
static void wait_as(thread_state state)
{
    unsigned own = fake_place.thread.x;
    unsigned next = own + direction;
    threads[own].state = state;
    if (next / WARP == own / WARP)
        resume(&threads[own], next);
    else
        change(&threads[own], &scheduler, NULL);
}

static void serve(void)
{
    for (;;) {
        running->launch.run(running->call);
        if (threads[fake_place.thread.x].copies)
            fake_violation("a kernel: a thread ends with a copy under way");
        wait_as(DONE);
    }
}

static void resume(thread *from, unsigned index)
{
    static ucontext_t fresh;
    thread *t = &threads[index];
    bool is_new = !t->has_stack;
    if (is_new) {
        char *stack =
            mmap(NULL, STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (stack == MAP_FAILED || mprotect(stack, 4096, PROT_NONE) != 0 || getcontext(&fresh) != 0)
            abort();
        /* Stacks that start at the same place in a page would share a few lines of the cache. */
        fresh.uc_stack = (stack_t){.ss_sp = stack, .ss_size = STACK_BYTES - index % 64 * 576};
        makecontext(&fresh, serve, 0);
        t->has_stack = true;
    }
    fake_place.thread.x = index;
    change(from, t, is_new ? &fresh : NULL);
}

void fake_meet_block(void)
{
    wait_as(AT_BARRIER);
}

const void *fake_meet_warp(unsigned mask, fake_meeting kind, const void *own, size_t size_bytes)
{
    char *values = (char *)met[turn];
    if (mask != 0xffffffffU || size_bytes > MOST_MET_BYTES)
        fake_violation("a kernel: only instructions of whole warps are modelled");
    memcpy(values + fake_place.thread.x % WARP * size_bytes, own, size_bytes);
    threads[fake_place.thread.x].kind = kind;
    wait_as(AT_WARP);
    return values;
}

void fake_start_copy(void *to, const void *from)
{
    unsigned own = fake_place.thread.x;
    if (((uintptr_t)to | (uintptr_t)from) % 16 || (from && !fake_is_device_address(from)) ||
        threads[own].copies == MOST_COPIES) {
        fake_violation("cp.async: it takes 16 aligned bytes of device memory");
        return;
    }
    copies[own][threads[own].copies].to = memset(to, 0xff, 16);
    copies[own][threads[own].copies++].from = from;
}

void fake_finish_copies(void)
{
    unsigned own = fake_place.thread.x;
    static const char zeros[16];
    for (int *left = &threads[own].copies; *left > 0; --*left) {
        const void *from = copies[own][*left - 1].from;
        memcpy(copies[own][*left - 1].to, from ? from : zeros, 16);
    }
}

/* Up to its next barrier, or its end. */
static bool run_warp(unsigned first, bool backwards)
{
    const thread *lanes = &threads[first];
    do {
        turn = !turn;
        direction = backwards ? -1 : 1;
        resume(&scheduler, first + (backwards ? WARP - 1 : 0));
        for (unsigned i = 1; i < WARP; i++)
            if (lanes[i].state != lanes->state ||
                (lanes->state == AT_WARP && lanes[i].kind != lanes->kind))
                return fake_violation("a kernel: the lanes of a warp do not all meet");
    } while (lanes->state == AT_WARP);
    return true;
}

static void run_block(bool backwards)
{
    unsigned count = fake_place.threads.x;
    do {
        for (unsigned i = 0; i < count; i += WARP)
            if (!run_warp(backwards ? count - WARP - i : i, backwards))
                abort(); /* its threads cannot be taken up again */
        for (unsigned i = WARP; i < count; i += WARP)
            if (threads[i].state != threads->state &&
                !fake_violation("a kernel: some warps miss a barrier"))
                abort();
    } while (threads->state == AT_BARRIER);
}

static bool run_kernel(void *work)
{
    static bool backwards;
    running = work;
    const fake_launch *launch = &running->launch;
    fake_place.threads.x = launch->threads;
    fake_place.blocks.x = launch->blocks;
    fake_place.shared_bytes = launch->shared_bytes;
    fake_place.shared = NULL;
    if (launch->shared_bytes && posix_memalign(&fake_place.shared, 1024, launch->shared_bytes) != 0)
        abort();
    backwards = !backwards;
    for (unsigned b = 0; b < launch->blocks; b++) {
        fake_place.block.x = backwards ? launch->blocks - 1 - b : b;
        if (fake_place.shared)
            memset(fake_place.shared, 0xff, launch->shared_bytes);
        run_block(backwards != b % 2);
    }
    free(fake_place.shared);
    return true;
}

static size_t *granted_to(const void *kernel)
{
    int k = 0;
    while (k < MOST_KERNELS - 1 && granted[k].kernel && granted[k].kernel != kernel)
        k++;
    granted[k].kernel = kernel;
    return &granted[k].size_bytes;
}

cudaError_t cudaFuncSetAttribute(const void *kernel, enum cudaFuncAttribute attribute, int value)
{
    if ((attribute != cudaFuncAttributeMaxDynamicSharedMemorySize || value > MOST_SHARED) &&
        !fake_violation("cudaFuncSetAttribute: more shared memory than a block can have"))
        return cudaErrorInvalidValue;
    *granted_to(kernel) = (size_t)value;
    return cudaSuccess;
}

void fake_check_argument(const void *pointer)
{
    if (pointer && !fake_is_device_address(pointer))
        fake_violation("a kernel: a host pointer where a device pointer belongs");
}

void fake_check_list(const void *pointer)
{
    if (pointer && !fake_is_pinned(pointer))
        fake_violation("a kernel: a list that is not in staging memory");
}

cudaError_t fake_queue_kernel(cudaStream_t stream, const fake_launch *launch, const void *call,
                              size_t size_bytes)
{
    kernel_call work;
    if ((!launch->blocks || launch->blocks > INT32_MAX || !launch->threads ||
         launch->threads > MOST_THREADS || launch->threads % WARP ||
         (launch->shared_bytes > SHARED_BY_DEFAULT &&
          launch->shared_bytes > *granted_to(launch->kernel))) &&
        !fake_violation("a kernel: its grid or its shared memory is out of range"))
        return cudaErrorInvalidConfiguration;
    work.launch = *launch;
    memcpy(work.call, call, size_bytes);
    fake_gpu.kernels++;
    fake_enqueue(stream, run_kernel, &work, offsetof(kernel_call, call) + size_bytes);
    return cudaSuccess;
}
