#include "cli/ranks.h"

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <time.h>
#include <unistd.h>

enum { TICKS_PER_SECOND = 10, STAGGER_S = 3 };

static atomic_bool is_fed;
static atomic_int own_rank = -1; /* while MPI starts */
static double limit_s;

/* It counts its own ticks and reads no clock, so a suspended job loses no time. */
static void *watch(void *unused)
{
    char message[256];
    int rank = 0;
    (void)unused;
    for (double ticks = 0, wait_s = limit_s; ticks < wait_s * TICKS_PER_SECOND;) {
        nanosleep(&(struct timespec){.tv_nsec = 1000000000 / TICKS_PER_SECOND}, NULL);
        ticks = atomic_exchange(&is_fed, false) ? 0 : ticks + 1;
        rank = own_rank;
        wait_s = limit_s + STAGGER_S * ((rank >= 1) + (rank >= 2));
    }
    static const char advice[] = "If that is expected, raise --timeout";
    int size = rank < 0 ? snprintf(message, sizeof message,
                                   "sbp: MPI did not start within %g s: a rank is missing or "
                                   "cannot be reached. %s\n",
                                   limit_s, advice)
                        : snprintf(message, sizeof message,
                                   "sbp: rank %d has made no progress for %g s, so the job ends: a "
                                   "rank, the network or a filesystem has stalled. %s\n",
                                   rank, limit_s, advice);
    /* The main thread may hold any lock, of stdio or of MPI. */
    while (write(STDERR_FILENO, message, (size_t)size) < 0 && errno == EINTR)
        continue;
    _exit(CLI_NO);
}

sbp_status cli_watchdog_start(double timeout_s, sbp_error *err)
{
    pthread_t thread;
    sigset_t all;
    sigset_t before;
    limit_s = timeout_s;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int code = pthread_create(&thread, NULL, watch, NULL);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (code != 0)
        return cli_fail(err, SBP_ERR_NOMEM, "cannot start a thread: %s", strerror(code));
    pthread_detach(thread);
    return SBP_OK;
}

void cli_watchdog_set_rank(int rank)
{
    own_rank = rank;
    is_fed = true;
}

void cli_watchdog_feed(void *unused)
{
    (void)unused;
    atomic_store_explicit(&is_fed, true, memory_order_relaxed);
}
