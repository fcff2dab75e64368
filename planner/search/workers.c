#include "planner/search/workers.h"

#include <assert.h>
#include <time.h>

#include "planner/solver/team.h"

enum { REPEAT_NS = 100000000 }; /* of a line of progress */

typedef struct {
    sbp_job *job;
    void *context;
    sbp_arena *arena;
    sbp_status status;
    bool is_done;
} job_slot;

struct sbp_workers {
    sbp_arena *arena;
    const sbp_request *request;
    sbp_text label;
    pthread_t thread[SBP_MOST_JOBS];
    int threads, cores;
    pthread_mutex_t lock; /* of the rest */
    pthread_cond_t has_work, has_result;
    job_slot slot[SBP_MOST_JOBS];
    int64_t started, begun, handed_back; /* job n has slot n mod SBP_MOST_JOBS */
    bool is_ending;
};

static sbp_status call(const job_slot *slot)
{
    slot->job(slot->context);
    return SBP_OK;
}

static void run_guarded(job_slot *slot)
{
    SBP_GUARD(slot->status, slot->arena, NULL, call(slot));
}

/* Expects the lock, and lets go of it meanwhile. */
static void run_next(sbp_workers *w)
{
    int64_t number = w->begun++;
    job_slot *slot = &w->slot[number % SBP_MOST_JOBS];
    pthread_mutex_unlock(&w->lock);
    run_guarded(slot);
    pthread_mutex_lock(&w->lock);
    slot->is_done = true;
    if (number == w->handed_back)
        pthread_cond_signal(&w->has_result);
}

static void *serve(void *context)
{
    sbp_workers *w = context;
    pthread_mutex_lock(&w->lock);
    while (!w->is_ending)
        if (w->begun < w->started)
            run_next(w);
        else
            pthread_cond_wait(&w->has_work, &w->lock);
    pthread_mutex_unlock(&w->lock);
    return NULL;
}

sbp_workers *sbp_workers_new(sbp_arena *arena, const sbp_request *request)
{
    sbp_workers *w = SBP_NEW(arena, sbp_workers, 1);
    *w = (sbp_workers){.arena = arena,
                       .request = request,
                       .cores = sbp_team_cores(),
                       .lock = PTHREAD_MUTEX_INITIALIZER,
                       .has_work = PTHREAD_COND_INITIALIZER,
                       .has_result = PTHREAD_COND_INITIALIZER};
    return w;
}

void sbp_workers_label(sbp_workers *workers, sbp_text label)
{
    workers->label = label;
}

int sbp_workers_pending(const sbp_workers *workers)
{
    return (int)(workers->started - workers->handed_back);
}

void sbp_workers_start(sbp_workers *workers, sbp_job *job, void *context, sbp_arena *own)
{
    assert(sbp_workers_pending(workers) < SBP_MOST_JOBS);
    pthread_mutex_lock(&workers->lock);
    workers->slot[workers->started++ % SBP_MOST_JOBS] =
        (job_slot){.job = job, .context = context, .arena = own};
    pthread_cond_signal(&workers->has_work);
    pthread_mutex_unlock(&workers->lock);
    if (workers->threads < sbp_min(workers->cores, sbp_workers_pending(workers)))
        workers->threads += sbp_thread_start(&workers->thread[workers->threads], serve, workers);
}

/* Where no thread could be started, the caller does the job. */
static bool has_ended(sbp_workers *w, const job_slot *slot)
{
    struct timespec until;
    clock_gettime(CLOCK_REALTIME, &until);
    until.tv_sec += (until.tv_nsec + REPEAT_NS) / 1000000000;
    until.tv_nsec = (until.tv_nsec + REPEAT_NS) % 1000000000;
    pthread_mutex_lock(&w->lock);
    if (!w->threads)
        run_next(w);
    while (!slot->is_done && pthread_cond_timedwait(&w->has_result, &w->lock, &until) == 0)
        continue;
    bool is_done = slot->is_done;
    w->handed_back += is_done;
    pthread_mutex_unlock(&w->lock);
    return is_done;
}

void *sbp_workers_finish(sbp_workers *workers, const char *line)
{
    const job_slot *slot = &workers->slot[workers->handed_back % SBP_MOST_JOBS];
    do
        sbp_request_tell(workers->request, "%s%s", workers->label.text, line);
    while (!has_ended(workers, slot));
    if (slot->status != SBP_OK)
        sbp_arena_unwind(workers->arena);
    return slot->context;
}

void sbp_workers_end(sbp_workers *workers)
{
    pthread_mutex_lock(&workers->lock);
    workers->is_ending = true;
    pthread_cond_broadcast(&workers->has_work);
    pthread_mutex_unlock(&workers->lock);
    for (int t = 0; t < workers->threads; t++)
        pthread_join(workers->thread[t], NULL);
    pthread_cond_destroy(&workers->has_work);
    pthread_cond_destroy(&workers->has_result);
    pthread_mutex_destroy(&workers->lock);
}
