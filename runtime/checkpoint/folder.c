#include "runtime/checkpoint/folder.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

static const char *const names[SBP_FILES] = {"config.json",           "model.safetensors",
                                             "spiece.model",          "tokenizer_config.json",
                                             "optimizer.safetensors", "training.json"};

const char *sbp_folder_file(sbp_arena *arena, const char *checkpoint, sbp_checkpoint_file file)
{
    return sbp_print(arena, "%s/%s", checkpoint, names[file]);
}

sbp_status sbp_folder_failure(const char *path, sbp_error *err)
{
    return SBP_FAIL(err, SBP_ERR_IO, "cannot write %s: %s", path, strerror(errno));
}

static const char *step_path(sbp_arena *arena, const char *folder, int64_t step)
{
    return sbp_print(arena, "%s/step-%" PRId64, folder, step);
}

const char *sbp_folder_partial(sbp_arena *arena, const char *folder, int64_t step)
{
    return sbp_print(arena, "%s.partial", step_path(arena, folder, step));
}

/* The highest step below `limit` whose name ends in `suffix`; -1 if there is none. */
static int64_t newest(const char *folder, int64_t limit, const char *suffix)
{
    int64_t best = -1;
    DIR *listing = opendir(folder);
    for (const struct dirent *entry; listing && (entry = readdir(listing));) {
        char *end = NULL;
        if (strncmp(entry->d_name, "step-", 5) != 0 || entry->d_name[5] < '1' ||
            entry->d_name[5] > '9')
            continue;
        int64_t step = strtoll(entry->d_name + 5, &end, 10);
        if (step < limit && step > best && strcmp(end, suffix) == 0)
            best = step;
    }
    if (listing)
        closedir(listing);
    return best;
}

/* It goes by the names and not by the link, which a copy may have lost. */
const char *sbp_folder_find(sbp_arena *arena, const char *folder)
{
    int64_t step = newest(folder, INT64_MAX, "");
    return step >= 0 ? step_path(arena, folder, step)
           : sbp_path_exists(sbp_folder_file(arena, folder, SBP_FILE_STATE)) ? folder
                                                                             : NULL;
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
    return symlink(target, fresh) == 0 && rename(fresh, path) == 0 ? SBP_OK
                                                                   : sbp_folder_failure(path, err);
}

/* The links to the files go first: those of a first checkpoint dangle until `latest` is there. */
static sbp_status link_step(sbp_arena *arena, const char *folder, int64_t step, sbp_error *err)
{
    for (sbp_checkpoint_file f = 0; f < SBP_FILE_MOMENTS; f++)
        if (sbp_path_exists(sbp_folder_file(arena, step_path(arena, folder, step), f)))
            SBP_TRY(replace_link(arena, folder, sbp_folder_file(arena, folder, f),
                                 sbp_folder_file(arena, "latest", f), err));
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
    return flock(*fd, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK
               ? SBP_BAD_INPUT(
                     err, "another run is saving in %s; stop it, or save in another folder", folder)
               : SBP_OK;
}

sbp_status sbp_folder_claim(sbp_arena *arena, const char *folder, const char *resumed,
                            sbp_error *err)
{
    int64_t step = newest(folder, INT64_MAX, "");
    if (step >= 0 && !sbp_path_is_same(step_path(arena, folder, step), resumed))
        return SBP_BAD_INPUT(err,
                             "%s holds a checkpoint of step %" PRId64
                             " already; continue it with --resume %s, or save in another folder",
                             folder, step, folder);
    for (sbp_checkpoint_file f = 0; f < SBP_FILES; f++) {
        struct stat about;
        if (lstat(sbp_folder_file(arena, folder, f), &about) == 0 &&
            (step < 0 || !S_ISLNK(about.st_mode)))
            return SBP_BAD_INPUT(err, "saving would replace %s; save in another folder",
                                 sbp_folder_file(arena, folder, f));
    }
    SBP_TRY(make_folder(arena, folder, err));
    SBP_TRY(lock(arena, folder, err));
    const char *probe = sbp_print(arena, "%s/link.partial", folder);
    unlink(probe);
    if (symlink("latest", probe) != 0 || unlink(probe) != 0)
        return SBP_BAD_INPUT(err, "cannot save in %s: making a symbolic link failed: %s", folder,
                             strerror(errno));
    return step >= 0 ? link_step(arena, folder, step, err)
                     : SBP_OK; /* a kill may have come between */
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

void sbp_folder_discard(sbp_arena *arena, const char *checkpoint)
{
    if (unlink(checkpoint) == 0) /* it was a link, and what that leads to is not ours */
        return;
    for (int f = SBP_FILES - 1; f >= 0; f--) /* the state first */
        unlink(sbp_folder_file(arena, checkpoint, (sbp_checkpoint_file)f));
    rmdir(checkpoint);
}

sbp_status sbp_folder_begin(sbp_arena *arena, const char *folder, int64_t step, sbp_error *err)
{
    for (int64_t old = INT64_MAX; (old = newest(folder, old, ".partial")) >= 0;)
        sbp_folder_discard(arena, sbp_folder_partial(arena, folder, old));
    const char *partial = sbp_folder_partial(arena, folder, step);
    return mkdir(partial, 0777) == 0 ? SBP_OK : sbp_folder_failure(partial, err);
}

sbp_status sbp_folder_commit(sbp_arena *arena, const char *folder, int64_t step, int64_t keep,
                             sbp_error *err)
{
    const char *partial = sbp_folder_partial(arena, folder, step);
    SBP_TRY(sync_folder(partial, err));
    if (rename(partial, step_path(arena, folder, step)) != 0)
        return sbp_folder_failure(step_path(arena, folder, step), err);
    SBP_TRY(sync_folder(folder, err));
    SBP_TRY(link_step(arena, folder, step, err));
    for (int64_t old = step; (old = newest(folder, old, "")) >= 0;)
        if (--keep <= 0 &&
            rename(step_path(arena, folder, old), sbp_folder_partial(arena, folder, old)) == 0)
            sbp_folder_discard(arena, sbp_folder_partial(arena, folder, old));
    return SBP_OK;
}
