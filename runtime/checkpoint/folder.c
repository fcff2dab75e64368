#include "runtime/checkpoint/folder.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "formats/quantity.h"
#include "runtime/checkpoint/state.h"

enum {
    ALL_FILES = (1 << SBP_FILES) - 1,
    /* A folder with one of these holds a model. */
    TELLING_FILES = ((1 << SBP_FILE_VOCABULARY) - 1) | 1 << SBP_FILE_MOMENTS | 1 << SBP_FILE_STATE,
    /* It may have its own of these, and then gets no link. */
    NOTES = (1 << SBP_FILE_MOMENTS) - (1 << SBP_FILE_CARD)
};

sbp_status sbp_folder_failure(const char *path, sbp_error *err)
{
    return SBP_FAIL(err, SBP_ERR_IO, "cannot write %s: %s", path, strerror(errno));
}

const char *sbp_folder_step(sbp_arena *arena, const char *folder, int64_t step)
{
    return sbp_path_join(arena, folder, sbp_print(arena, "step-%" PRId64, step));
}

const char *sbp_folder_partial(sbp_arena *arena, const char *folder, int64_t step)
{
    return sbp_print(arena, "%s.partial", sbp_folder_step(arena, folder, step));
}

/* The N of "step-N" and `suffix`; -1 for any other name. */
static int64_t step_named(const char *name, const char *suffix)
{
    char *end = NULL;
    if (strncmp(name, "step-", 5) != 0 || name[5] < '1' || name[5] > '9')
        return -1;
    int64_t step = strtoll(name + 5, &end, 10);
    return strcmp(end, suffix) == 0 ? step : -1;
}

static int by_newest(const void *a, const void *b)
{
    return (*(const int64_t *)a < *(const int64_t *)b) -
           (*(const int64_t *)a > *(const int64_t *)b);
}

/* A folder with only a user's files is what pruning leaves. */
sbp_steps sbp_folder_steps(sbp_arena *arena, const char *folder)
{
    const sbp_paths names = sbp_folder_list(arena, folder);
    sbp_steps steps = {0};
    for (int i = 0; i < names.count; i++) {
        int64_t step = step_named(names.at[i], "");
        const char *path = sbp_path_join(arena, folder, names.at[i]);
        if (step >= 0 && (sbp_path_is_taken(sbp_folder_file(arena, path, SBP_FILE_STATE)) ||
                          sbp_path_is_taken(sbp_folder_file(arena, path, SBP_FILE_WEIGHTS)) ||
                          sbp_path_is_taken(sbp_folder_file(arena, path, SBP_FILE_ADAPTERS)) ||
                          (sbp_path_is_folder(path) && sbp_folder_list(arena, path).count == 0)))
            *SBP_PUSH(arena, steps) = step;
    }
    if (steps.count)
        qsort(steps.at, (size_t)steps.count, sizeof *steps.at, by_newest);
    return steps;
}

/* It goes by the names and not by the link, which a copy may have lost. */
const char *sbp_folder_find(sbp_arena *arena, const char *folder)
{
    const sbp_steps steps = sbp_folder_steps(arena, folder);
    if (steps.count)
        return sbp_folder_step(arena, folder, steps.at[0]);
    return sbp_path_exists(sbp_folder_file(arena, folder, SBP_FILE_STATE)) ? folder : NULL;
}

static sbp_status sync_folder(const char *path, sbp_error *err)
{
    int fd = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    sbp_status status =
        fd < 0 || (fsync(fd) != 0 && errno != EINVAL) ? sbp_folder_failure(path, err) : SBP_OK;
    if (fd >= 0)
        close(fd);
    return status;
}

static sbp_status replace_link(sbp_arena *arena, const char *folder, const char *path,
                               const char *target, sbp_error *err)
{
    const char *fresh = sbp_print(arena, "%s/link.partial", folder);
    unlink(fresh);
    bool is_done = symlink(target, fresh) == 0 && rename(fresh, path) == 0;
    return is_done ? SBP_OK : sbp_folder_failure(path, err);
}

/* "" unless it is a link. */
static const char *target_of(sbp_arena *arena, const char *path)
{
    char target[PATH_MAX];
    ssize_t length = readlink(path, target, sizeof target);
    return sbp_print(arena, "%.*s", length > 0 ? (int)length : 0, target);
}

static bool is_real_folder(sbp_arena *arena, const char *path)
{
    return sbp_path_is_folder(path) && !*target_of(arena, path);
}

static bool is_our_link(sbp_arena *arena, const char *folder, sbp_checkpoint_file file)
{
    return strcmp(target_of(arena, sbp_folder_file(arena, folder, file)),
                  sbp_folder_file(arena, "latest", file)) == 0;
}

/* The links to the files go first: those of a first checkpoint dangle until `latest` is there. */
static sbp_status link_step(sbp_arena *arena, const char *folder, int64_t step, sbp_error *err)
{
    for (sbp_checkpoint_file f = 0; f < SBP_FILE_MOMENTS; f++) {
        const char *link = sbp_folder_file(arena, folder, f);
        bool is_needed =
            sbp_path_exists(sbp_folder_file(arena, sbp_folder_step(arena, folder, step), f));
        if (is_needed && !sbp_path_is_taken(link))
            SBP_TRY(replace_link(arena, folder, link, sbp_folder_file(arena, "latest", f), err));
        else if (!is_needed && is_our_link(arena, folder, f))
            unlink(link);
    }
    SBP_TRY(replace_link(arena, folder, sbp_print(arena, "%s/latest", folder),
                         sbp_print(arena, "step-%" PRId64, step), err));
    return sync_folder(folder, err);
}

static sbp_status make_folder(sbp_arena *arena, const char *folder, sbp_error *err)
{
    for (const char *slash = strchr(folder + 1, '/'); slash; slash = strchr(slash + 1, '/'))
        mkdir(sbp_print(arena, "%.*s", (int)(slash - folder), folder), 0777);
    if ((mkdir(folder, 0777) != 0 && errno != EEXIST) ||
        access(sbp_print(arena, "%s/.", folder), W_OK) != 0)
        return SBP_BAD_INPUT(err, "cannot save in %s: %s", folder, strerror(errno));
    return SBP_OK;
}

static void close_descriptor(void *fd)
{
    close(*(int *)fd);
}

static const char *lock_path(sbp_arena *arena, const char *folder)
{
    return sbp_print(arena, "%s/.lock", folder);
}

/* The system drops the lock of a process that dies. A filesystem without locks goes unguarded. */
static sbp_status lock(sbp_arena *arena, const char *folder, sbp_error *err)
{
    int *fd = SBP_NEW(arena, int, 1);
    *fd = open(lock_path(arena, folder), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0666);
    if (*fd < 0)
        return SBP_BAD_INPUT(err, "cannot save in %s: %s", folder, strerror(errno));
    sbp_arena_defer(arena, close_descriptor, fd);
    if (flock(*fd, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK)
        return SBP_OK;
    return SBP_BAD_INPUT(err, "another run is saving in %s; stop it, or save in another folder",
                         folder);
}

static sbp_status check_names_are_free(sbp_arena *arena, const char *folder, unsigned files,
                                       sbp_error *err)
{
    const char *latest = sbp_path_join(arena, folder, "latest");
    const char *taken =
        sbp_path_is_taken(latest) && step_named(target_of(arena, latest), "") < 0 ? latest : NULL;
    for (sbp_checkpoint_file f = SBP_FILES; f-- > 0;) {
        const char *path = sbp_folder_file(arena, folder, f);
        if (files >> f & 1 && sbp_path_is_taken(path) && !is_our_link(arena, folder, f))
            taken = path;
    }
    return taken ? SBP_BAD_INPUT(err, "saving would replace %s; save in another folder", taken)
                 : SBP_OK;
}

/* A later step's name may be taken by what is no checkpoint. */
static sbp_status check_steps_are_free(sbp_arena *arena, const char *folder, int64_t newest,
                                       sbp_error *err)
{
    const sbp_paths names = sbp_folder_list(arena, folder);
    for (int i = 0; i < names.count; i++) {
        const char *path = sbp_path_join(arena, folder, names.at[i]);
        if (step_named(names.at[i], "") > newest ||
            (step_named(names.at[i], ".partial") > newest && !is_real_folder(arena, path)))
            return SBP_BAD_INPUT(err, "saving would replace %s; save in another folder", path);
    }
    return SBP_OK;
}

sbp_status sbp_folder_claim(sbp_arena *arena, const char *folder, const char *resumed,
                            unsigned files, sbp_error *err)
{
    const sbp_steps steps = sbp_folder_steps(arena, folder);
    int64_t step = steps.count ? steps.at[0] : -1;
    if (step >= 0 && !sbp_path_is_same(sbp_folder_step(arena, folder, step), resumed))
        return SBP_BAD_INPUT(err,
                             "%s holds a checkpoint of step %" PRId64
                             " already; continue it with --resume %s, or save in another folder",
                             folder, step, folder);
    SBP_TRY(check_names_are_free(
        arena, folder, (files & ~(unsigned)NOTES) | (step < 0 ? TELLING_FILES : 0U), err));
    SBP_TRY(check_steps_are_free(arena, folder, step, err));
    SBP_TRY(make_folder(arena, folder, err));
    SBP_TRY(lock(arena, folder, err));
    const char *probe = sbp_print(arena, "%s/link.partial", folder);
    unlink(probe);
    if (symlink("latest", probe) != 0 || unlink(probe) != 0)
        return SBP_BAD_INPUT(err, "cannot save in %s: making a symbolic link failed: %s", folder,
                             strerror(errno));
    /* A kill may have come between a commit and its links. */
    return step >= 0 ? link_step(arena, folder, step, err) : SBP_OK;
}

/* It tries to create rank 0's lock, since NFS may answer a mere look from its cache. */
sbp_status sbp_folder_check_shared(sbp_arena *arena, const char *folder, sbp_error *err)
{
    const char *path = lock_path(arena, folder);
    SBP_TRY(make_folder(arena, folder, err));
    int fd = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (fd < 0)
        return errno == EEXIST ? SBP_OK : sbp_folder_failure(path, err);
    close(fd);
    unlink(path);
    rmdir(folder);
    return SBP_BAD_INPUT(err, "its %s is not rank 0's; save on a filesystem that all ranks share",
                         folder);
}

bool sbp_folder_owns(sbp_arena *arena, const char *folder, const char *path)
{
    const char *name = strrchr(path, '/') ? strrchr(path, '/') + 1 : path;
    bool is_ours = strcmp(name, "latest") == 0 || strcmp(name, "link.partial") == 0 ||
                   strcmp(name, ".lock") == 0 || step_named(name, "") >= 0 ||
                   step_named(name, ".partial") >= 0;
    for (sbp_checkpoint_file f = 0; f < SBP_FILES; f++)
        is_ours |= strcmp(name, sbp_file_names[f]) == 0;
    bool owns = is_ours && sbp_path_is_same(sbp_path_beside(arena, path, "."), folder);
    const sbp_steps steps = sbp_folder_steps(arena, folder);
    for (int i = 0; i < steps.count && !owns && sbp_path_exists(path); i++)
        for (sbp_checkpoint_file f = 0; f < SBP_FILES; f++)
            owns |= sbp_path_is_same(
                sbp_folder_file(arena, sbp_folder_step(arena, folder, steps.at[i]), f), path);
    for (sbp_checkpoint_file f = 0; f < SBP_FILES; f++)
        owns |= sbp_path_is_same(sbp_folder_file(arena, folder, f), path);
    return owns;
}

int64_t sbp_folder_free_bytes(const char *folder)
{
    struct statvfs disk;
    if (statvfs(folder, &disk) != 0 || disk.f_blocks == 0)
        return INT64_MAX;
    return (int64_t)fmin((double)disk.f_bavail * (double)disk.f_frsize, 0x1p62);
}

/* The state goes last, so that the next save ends a removal that was cut short. */
static void remove_files(sbp_arena *arena, const char *checkpoint, unsigned files)
{
    if (unlink(checkpoint) == 0) /* it was a link, and what that leads to is not ours */
        return;
    for (sbp_checkpoint_file f = 0; f < SBP_FILES; f++)
        if (files >> f & 1)
            unlink(sbp_folder_file(arena, checkpoint, f));
    rmdir(checkpoint);
}

/* The state goes first, so that no part is taken for a whole. */
void sbp_folder_discard(sbp_arena *arena, const char *partial)
{
    unlink(sbp_folder_file(arena, partial, SBP_FILE_STATE));
    remove_files(arena, partial, ALL_FILES);
}

/* The files of a checkpoint that may go; else none. */
static unsigned removable_files(sbp_arena *arena, sbp_keep keep, const char *checkpoint)
{
    sbp_arena *scratch = sbp_arena_child(arena);
    sbp_training_state state;
    int64_t own = 0;
    bool goes = sbp_training_state_read(&state, scratch,
                                        sbp_folder_file(scratch, checkpoint, SBP_FILE_STATE),
                                        NULL) == SBP_OK &&
                sbp_integer_parse(&own, sbp_recorded_find(&state.settings, "train.keep")) &&
                (own <= keep.count || keep.is_forced);
    sbp_arena_free(scratch);
    return goes ? state.files | 1U << SBP_FILE_STATE : 0;
}

bool sbp_keep_lets_go(sbp_arena *scratch, sbp_keep keep, const char *checkpoint)
{
    return removable_files(scratch, keep, checkpoint) != 0;
}

sbp_status sbp_folder_begin(sbp_arena *arena, const char *folder, int64_t step, sbp_error *err)
{
    const sbp_paths names = sbp_folder_list(arena, folder);
    for (int i = 0; i < names.count; i++) {
        const char *path = sbp_path_join(arena, folder, names.at[i]);
        if (step_named(names.at[i], ".partial") >= 0 && is_real_folder(arena, path))
            sbp_folder_discard(arena, path);
    }
    const char *partial = sbp_folder_partial(arena, folder, step);
    /* An earlier one stays if it holds another program's file, as NFS leaves after a kill. */
    return mkdir(partial, 0777) == 0 || errno == EEXIST ? SBP_OK : sbp_folder_failure(partial, err);
}

sbp_status sbp_folder_commit(sbp_arena *arena, const char *folder, int64_t step, sbp_keep keep,
                             sbp_error *err)
{
    const char *partial = sbp_folder_partial(arena, folder, step);
    SBP_TRY(sync_folder(partial, err));
    if (rename(partial, sbp_folder_step(arena, folder, step)) != 0)
        return sbp_folder_failure(sbp_folder_step(arena, folder, step), err);
    SBP_TRY(sync_folder(folder, err));
    SBP_TRY(link_step(arena, folder, step, err));
    const sbp_steps steps = sbp_folder_steps(arena, folder);
    int64_t kept = 0;
    for (int i = 0; i < steps.count; i++) {
        const char *old = sbp_folder_step(arena, folder, steps.at[i]);
        if (steps.at[i] > step || !sbp_path_exists(sbp_folder_file(arena, old, SBP_FILE_STATE)) ||
            kept++ < keep.count)
            continue;
        unsigned files = removable_files(arena, keep, old);
        if (files)
            remove_files(arena, old, files);
    }
    return SBP_OK;
}
