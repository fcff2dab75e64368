#define _GNU_SOURCE /* NOLINT: for the affinity mask */
#include "planner/solver/team.h"

#include <sched.h>
#include <signal.h>
#include <unistd.h>

typedef struct {
    sbp_team_work *run;
    void *context;
    atomic_bool *stop;
    int index;
    pthread_t thread;
    sbp_status status;
} seat;

static sbp_status take_part(const seat *s, sbp_arena *arena)
{
    s->run(s->context, arena, s->index);
    return SBP_OK;
}

static void *take_seat(void *argument)
{
    seat *s = argument;
    sbp_arena *arena = sbp_arena_create();
    SBP_GUARD(s->status, arena, NULL, take_part(s, arena));
    sbp_arena_free(arena);
    if (s->status != SBP_OK)
        atomic_store(s->stop, true);
    return NULL;
}

bool sbp_thread_start(pthread_t *thread, void *(*run)(void *), void *context)
{
    enum { STACK_BYTES = 8 << 20 };
    pthread_attr_t attributes;
    sigset_t all;
    sigset_t before;
    if (pthread_attr_init(&attributes) != 0)
        return false;
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    bool has_started = pthread_create(thread, &attributes, run, context) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
    return has_started;
}

void sbp_team_run(sbp_arena *arena, int least, int members, sbp_team_work *run, void *context,
                  atomic_bool *stop)
{
    seat *seats = SBP_NEW(arena, seat, members);
    int started = 1;
    for (int i = 0; i < members; i++)
        seats[i] = (seat){.run = run, .context = context, .stop = stop, .index = i};
    while (started < members &&
           sbp_thread_start(&seats[started].thread, take_seat, &seats[started]))
        started++;
    if (started < least)
        atomic_store(stop, true);
    take_seat(&seats[0]);
    bool has_failed = started < least || seats[0].status != SBP_OK;
    for (int i = 1; i < started; i++) {
        pthread_join(seats[i].thread, NULL);
        has_failed |= seats[i].status != SBP_OK;
    }
    if (has_failed)
        sbp_arena_unwind(arena);
}

int sbp_team_cores(void)
{
#ifdef CPU_COUNT
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed) == 0)
        return CPU_COUNT(&allowed);
#endif
    long online = sysconf(_SC_NPROCESSORS_ONLN);
    return online > 1 ? (int)online : 1;
}
