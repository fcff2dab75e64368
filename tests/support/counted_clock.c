/* Linked into a copy of the command, sbp_counted, whose watchdog no longer follows the wall clock.
 * It gets one tick for each training step, so a slow machine cannot set it off. A test grants more
 * ticks, one for each byte of the file ticks-RANK in the working folder. */
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <time.h>

#include "sbp/run.h"

enum { MS = 1000000 }; /* in nanoseconds */

static atomic_long steps;
static atomic_long ticks_of_steps;

/* NOLINTBEGIN(*-reserved-identifier,cert-dcl*): the linker's --wrap gives these names */
int __real_nanosleep(const struct timespec *time, struct timespec *left);
int __wrap_nanosleep(const struct timespec *time, struct timespec *left);
sbp_status __real_sbp_trainer_step(sbp_metrics *out, sbp_trainer *trainer, sbp_error *err);
sbp_status __wrap_sbp_trainer_step(sbp_metrics *out, sbp_trainer *trainer, sbp_error *err);

static void pause_for(long ns)
{
    __real_nanosleep(&(struct timespec){.tv_nsec = ns}, NULL);
}

static long ticks_granted(void)
{
    const char *rank = getenv("OMPI_COMM_WORLD_RANK");
    char path[64];
    struct stat file;
    snprintf(path, sizeof path, "ticks-%s", rank ? rank : "0");
    return stat(path, &file) == 0 ? file.st_size : 0;
}

/* In training, only the watchdog sleeps. */
int __wrap_nanosleep(const struct timespec *time, struct timespec *left)
{
    static long granted_ticks_used;
    (void)time;
    (void)left;
    while (ticks_of_steps == steps) {
        if (granted_ticks_used < ticks_granted()) {
            granted_ticks_used++;
            pause_for(10L * MS);
            return 0;
        }
        pause_for(MS);
    }
    ticks_of_steps++;
    return 0;
}

sbp_status __wrap_sbp_trainer_step(sbp_metrics *out, sbp_trainer *trainer, sbp_error *err)
{
    sbp_status status = __real_sbp_trainer_step(out, trainer, err);
    steps++;
    while (ticks_of_steps < steps)
        pause_for(MS);
    return status;
}
/* NOLINTEND(*-reserved-identifier,cert-dcl*) */
