/* Streams and events. A stream is a queue that moves on only while it is polled. */
#include <sched.h>
#include <stdlib.h>
#include <string.h>

#include "tests/fake_gpu/fake.h"

enum { MOST_QUEUED = 1024, PATIENCE = 200 };

typedef struct item {
    bool (*poll)(void *work);
    struct item *next;
    max_align_t work[];
} item;

struct CUstream_st {
    item *first, *last;
    long queued, done;
    bool is_urgent, is_eager;
    struct CUstream_st *next;
};

/* A point in a stream. */
struct CUevent_st {
    cudaStream_t stream;
    long position;
};

static struct CUstream_st default_stream; /* it heads the list of all */

static bool has_new_work;

static cudaStream_t resolve(cudaStream_t stream)
{
    return stream ? stream : &default_stream;
}

void fake_enqueue(cudaStream_t stream, bool (*poll)(void *), const void *work, size_t size_bytes)
{
    stream = resolve(stream);
    if (fake_gpu.is_dry)
        return;
    if (stream->queued - stream->done >= MOST_QUEUED &&
        cudaEventQuery(&(struct CUevent_st){stream, stream->done + 1}) &&
        stream->queued - stream->done >= MOST_QUEUED)
        fake_violation("a stream is full and stuck: the host would block, with no timeout");
    item *made = fake_new(sizeof *made + size_bytes);
    made->poll = poll;
    memcpy(made->work, work, size_bytes);
    if (stream->first)
        stream->last->next = made;
    else
        stream->first = made;
    stream->last = made;
    stream->queued++;
    has_new_work = true;
}

static bool advance(cudaStream_t stream)
{
    item *first = stream->first;
    if (!first || !first->poll(first->work))
        return false;
    stream->first = first->next;
    stream->done++;
    free(first);
    return true;
}

/* A stream that stays stuck may need a collective of another one, which a GPU would be running. */
static bool advance_after_eager_ones(cudaStream_t stream)
{
    static int stuck;
    for (cudaStream_t other = &default_stream; other; other = other->next)
        while (other != stream && (other->is_eager || (other->is_urgent && stuck > PATIENCE)) &&
               advance(other))
            continue;
    bool moved = advance(stream);
    stuck = moved ? 0 : stuck + (stuck <= PATIENCE);
    return moved;
}

static void begin_stall(void)
{
    fake_gpu.stalls += has_new_work;
    has_new_work = false;
    fake_expose_memory(true);
}

/* Work is never done by the time that it is first asked for. */
cudaError_t cudaStreamQuery(cudaStream_t stream)
{
    stream = resolve(stream);
    if (!stream->first)
        return cudaSuccess;
    begin_stall();
    while (advance_after_eager_ones(stream))
        continue;
    fake_expose_memory(false);
    return cudaErrorNotReady;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream)
{
    stream = resolve(stream);
    if (!stream->first)
        return cudaSuccess;
    begin_stall();
    while (stream->first)
        if (!advance_after_eager_ones(stream))
            sched_yield();
    fake_expose_memory(false);
    return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize(void)
{
    for (cudaStream_t stream = &default_stream; stream; stream = stream->next)
        cudaStreamSynchronize(stream);
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *out, unsigned flags)
{
    if (flags != cudaStreamNonBlocking && !fake_violation("only non-blocking streams are modelled"))
        return cudaErrorInvalidValue;
    *out = fake_new(sizeof **out);
    (*out)->next = default_stream.next;
    default_stream.next = *out;
    return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *lowest, int *highest)
{
    *lowest = 0;
    *highest = -5;
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *out, unsigned flags, int priority)
{
    cudaError_t code = cudaStreamCreateWithFlags(out, flags);
    if (code != cudaSuccess)
        return code;
    (*out)->is_urgent = priority < 0;
    (*out)->is_eager = priority < 0 && fake_gpu.device % 2;
    return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream)
{
    cudaDeviceSynchronize(); /* other streams may wait for points in this one */
    cudaStream_t *link = &default_stream.next;
    while (*link && *link != stream)
        link = &(*link)->next;
    if (!*link) {
        fake_violation("cudaStreamDestroy: not a stream");
        return cudaErrorInvalidResourceHandle;
    }
    *link = stream->next;
    free(stream);
    return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *out, unsigned flags)
{
    (void)flags;
    *out = fake_new(sizeof **out);
    return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event)
{
    free(event);
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream)
{
    *event = (struct CUevent_st){resolve(stream), resolve(stream)->queued};
    return cudaSuccess;
}

/* No stall: the stream has later work. */
cudaError_t cudaEventQuery(cudaEvent_t event)
{
    if (!event->stream || event->stream->done >= event->position)
        return cudaSuccess;
    fake_expose_memory(true);
    while (event->stream->done < event->position && advance_after_eager_ones(event->stream))
        continue;
    fake_expose_memory(false);
    return cudaErrorNotReady;
}

static bool reach(void *work)
{
    const struct CUevent_st *point = work;
    if (point->stream->done < point->position)
        advance(point->stream);
    return point->stream->done >= point->position;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags)
{
    (void)flags;
    if (event->stream && event->stream->done < event->position)
        fake_enqueue(stream, reach, event, sizeof *event);
    return cudaSuccess;
}
