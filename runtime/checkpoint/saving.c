#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <time.h>

#include "runtime/checkpoint/checkpoint.h"

enum {
    LONG_RUN_S = 120,
    WARM_STEPS = 5, /* after so many, or so long, the fastest step tells how long the rest takes */
    WARM_S = 10,
    PAUSES_PER_INTERVAL = 20 /* at least, so that saving takes no more than 5% of the time */
};

static int64_t count_removable(const sbp_trainer *t, sbp_arena *scratch, const char *folder)
{
    const sbp_steps steps = sbp_folder_steps(scratch, folder);
    int64_t count = 0;
    for (int i = 0; i < steps.count; i++)
        count += sbp_keep_lets_go(scratch, t->keep, sbp_folder_step(scratch, folder, steps.at[i]));
    return count;
}

/* An old checkpoint goes only after the new one is there. */
static sbp_status check_room(const sbp_trainer *t, const char *folder, int64_t removable,
                             sbp_error *err)
{
    int64_t largest_bytes = 0;
    int64_t size_bytes = sbp_checkpoint_bytes(&largest_bytes, t);
    int64_t free_bytes = sbp_folder_free_bytes(folder);
    int64_t saves =
        1 +
        (t->save_every ? (t->last_step - 1) / t->save_every - t->steps_done / t->save_every : 0);
    int64_t at_once = sbp_max(1, sbp_min(saves, t->keep.count + 1 - removable));
    struct rlimit limit;
    if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur < (rlim_t)largest_bytes)
        return SBP_BAD_INPUT(
            err, "cannot save in %s: a checkpoint has a file of %s, and ulimit -f allows %s",
            folder, sbp_bytes_text(largest_bytes).text,
            sbp_bytes_text((int64_t)limit.rlim_cur).text);
    if (free_bytes / at_once >= size_bytes)
        return SBP_OK;
    if (free_bytes < size_bytes)
        return SBP_BAD_INPUT(err,
                             "cannot save in %s: a checkpoint takes %s, and its disk has %s free; "
                             "make space, or save elsewhere",
                             folder, sbp_bytes_text(size_bytes).text,
                             sbp_bytes_text(free_bytes).text);
    return SBP_BAD_INPUT(
        err,
        "cannot save in %s: the run needs space for %" PRId64 " checkpoints of %s at once, "
        "and its disk has %s free; make space, lower train.keep, or save elsewhere",
        folder, at_once, sbp_bytes_text(size_bytes).text, sbp_bytes_text(free_bytes).text);
}

static void warn_of_spared(const sbp_trainer *t, sbp_arena *scratch, const char *folder,
                           int64_t removable)
{
    int64_t spared = sbp_folder_steps(scratch, folder).count - removable;
    if (spared)
        sbp_warn(&t->plan->warnings,
                 "%" PRId64 " checkpoint%s in %s will not be removed, since %s saved under a "
                 "higher train.keep, or without checksums",
                 spared, spared == 1 ? "" : "s", folder, spared == 1 ? "it was" : "they were");
}

static sbp_status claim(sbp_trainer *t, const char *folder, const char *resumed, sbp_error *err)
{
    unsigned files = t->tensor_files & ~(1U << SBP_FILE_MOMENTS);
    for (sbp_checkpoint_file f = 0; f < SBP_FILE_MOMENTS; f++)
        files |= t->handed_on[f].data ? 1U << f : 0;
    SBP_TRY(sbp_folder_claim(t->arena, folder, resumed, files, err));
    sbp_arena *scratch = sbp_arena_child(t->arena);
    int64_t removable = count_removable(t, scratch, folder);
    if (t->steps_done < t->last_step || t->steps_done > t->last_saved)
        SBP_TRY(check_room(t, folder, removable, err));
    warn_of_spared(t, scratch, folder, removable);
    sbp_arena_free(scratch);
    return SBP_OK;
}

static sbp_status join(sbp_trainer *t, const char *folder, sbp_error *err)
{
    t->save_folder = sbp_print(t->arena, "%s", folder);
    return t->executor.comm->rank == 0 ? SBP_OK : sbp_folder_check_shared(t->arena, folder, err);
}

sbp_status sbp_saving_start(sbp_trainer *trainer, const char *folder, const char *resumed,
                            sbp_error *err)
{
    sbp_comm *comm = trainer->executor.comm;
    sbp_status status;
    SBP_GUARD(status, trainer->arena, err,
              comm->rank == 0 ? claim(trainer, folder, resumed, err) : SBP_OK);
    SBP_TRY(sbp_comm_agree(comm, status, err));
    SBP_GUARD(status, trainer->arena, err, join(trainer, folder, err));
    status = sbp_comm_agree(comm, status, err);
    if (status != SBP_OK)
        trainer->save_folder = NULL;
    return status;
}

/* sbp-run-20260131-235959, and a number if that is taken. */
static sbp_status make_new_folder(sbp_text *name, sbp_error *err)
{
    char stem[64] = "";
    struct tm now = {0};
    localtime_r(&(time_t){time(NULL)}, &now);
    strftime(stem, sizeof stem, "sbp-run-%Y%m%d-%H%M%S", &now);
    for (int number = 1;; number++) {
        *name = number > 1 ? sbp_text_of("%s-%d", stem, number) : sbp_text_of("%s", stem);
        if (mkdir(name->text, 0777) == 0)
            return SBP_OK;
        if (errno != EEXIST)
            return SBP_BAD_INPUT(err, "cannot save in %s: %s", name->text, strerror(errno));
    }
}

sbp_status sbp_saving_start_anew(sbp_trainer *trainer, sbp_error *err)
{
    sbp_comm *comm = trainer->executor.comm;
    sbp_text name = {0};
    sbp_error cause = {0};
    sbp_status status =
        sbp_comm_agree(comm, comm->rank == 0 ? make_new_folder(&name, &cause) : SBP_OK, &cause);
    if (status == SBP_OK)
        status = sbp_comm_broadcast(comm, &name, sizeof name, &cause);
    if (status == SBP_OK)
        status = sbp_saving_start(trainer, name.text, NULL, &cause);
    if (status == SBP_OK)
        return SBP_OK;
    return SBP_FAIL(err, status,
                    "this run would be lost without checkpoints; give --save DIR, or --no-save: %s",
                    cause.message);
}

bool sbp_saving_is_long(const sbp_trainer *t)
{
    double taken_s = MPI_Wtime() - t->started_s;
    double whole_s = taken_s;
    if (t->steps_taken >= WARM_STEPS || (double)t->steps_taken * t->shortest_step_s > WARM_S)
        whole_s += t->shortest_step_s * (double)(t->last_step - t->steps_done);
    return (t->time_limit_s > 0 ? fmin(whole_s, t->time_limit_s) : whole_s) > LONG_RUN_S;
}

/* A save on the way must leave room for the last one. */
sbp_status sbp_saving_is_time(bool *out, sbp_trainer *t)
{
    double interval_s = t->is_interval_given
                            ? t->save_interval_s
                            : fmax(t->save_interval_s, PAUSES_PER_INTERVAL * t->last_pause_s);
    *out = t->save_interval_s > 0 && MPI_Wtime() - t->saved_at_s >= interval_s;
    if (!*out)
        return SBP_OK;
    sbp_arena *scratch = sbp_arena_child(t->arena);
    int64_t needed = count_removable(t, scratch, t->save_folder) >= t->keep.count ? 1 : 2;
    *out = sbp_folder_free_bytes(t->save_folder) / needed >= sbp_checkpoint_bytes(&(int64_t){0}, t);
    if (!*out) {
        sbp_warn(&t->plan->warnings,
                 "step %" PRId64 " is not saved, since the disk of %s would then have no "
                 "space for the last checkpoint; make space",
                 t->steps_done, t->save_folder);
        t->saved_at_s = MPI_Wtime();
    }
    sbp_arena_free(scratch);
    return SBP_OK;
}
