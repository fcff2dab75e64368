/* Saves, stopped or failed at each of their calls to the filesystem, and checkpoints that are
 * damaged afterwards. On one rank. */
#include <errno.h>
#include <math.h>
#include <spawn.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/wait.h>
#include <unistd.h>

#include "libsbp/base/random.h"
#include "runtime/checkpoint/checkpoint.h"
#include "tests/support/ranks.h"

enum { STEPS = 4 };

static int (*before_call)(void); /* gives the error with which the call fails, or 0 */
static int whole_partials, calls, failing_call, resumed_at[STEPS + 1];
static double losses[STEPS + 1];
static const char *folder, *copy;

static bool fails(void)
{
    int (*hook)(void) = before_call;
    before_call = NULL;
    int error = hook ? hook() : 0;
    before_call = hook;
    if (error)
        errno = error;
    return error;
}

/* NOLINTBEGIN(*-reserved-identifier,cert-dcl*,bugprone-macro-parentheses): the linker's --wrap */
#define WRAP(type, name, parameters, arguments)                                                    \
    type __real_##name parameters;                                                                 \
    type __wrap_##name parameters;                                                                 \
    type __wrap_##name parameters                                                                  \
    {                                                                                              \
        return fails() ? -1 : __real_##name arguments;                                             \
    }
WRAP(ssize_t, pwrite, (int fd, const void *data, size_t size, off_t at), (fd, data, size, at))
WRAP(int, fsync, (int fd), (fd))
WRAP(int, mkdir, (const char *path, mode_t mode), (path, mode))
WRAP(int, rename, (const char *from, const char *to), (from, to))
WRAP(int, symlink, (const char *target, const char *path), (target, path))
WRAP(int, unlink, (const char *path), (path))

static int64_t free_bytes = -1; /* that the disk is said to have, unless it is negative */

int __real_statvfs(const char *path, struct statvfs *disk);
int __wrap_statvfs(const char *path, struct statvfs *disk);
int __wrap_statvfs(const char *path, struct statvfs *disk)
{
    if (free_bytes < 0)
        return __real_statvfs(path, disk);
    *disk =
        (struct statvfs){.f_frsize = 1, .f_blocks = 1 << 30, .f_bavail = (fsblkcnt_t)free_bytes};
    return 0;
}
/* NOLINTEND(*-reserved-identifier,cert-dcl*,bugprone-macro-parentheses) */

static void run_program(const char *const *argv)
{
    pid_t child = 0;
    int status = -1;
    assert_int_equal(posix_spawnp(&child, argv[0], NULL, NULL, (char *const *)argv, NULL), 0);
    waitpid(child, &status, 0);
    assert_int_equal(status, 0);
}

static sbp_status try_run(sbp_trainer **out, const char *path, const char *plan,
                          const char *settings)
{
    sbp_config *config = NULL;
    sbp_trainer_options options = {
        .version = 1, .plan_path = plan, .save_folder = path, .resume_folder = path};
    assert_ok(try_config(&config, SBP_SOURCE_DIR "/tests/data/stored/run.yaml",
                         sbp_print(test_arena(),
                                   "model={d_model: 8, num_heads: 4};"
                                   "train={steps: 4, global_batch: 2, save_every: 1, keep: 1}; %s",
                                   settings)));
    sbp_status status = sbp_trainer_create(out, world.comm, config, &options, &test_error);
    sbp_config_free(config);
    return status;
}

static sbp_trainer *open_run(const char *path)
{
    sbp_trainer *trainer = NULL;
    assert_ok(try_run(&trainer, path, NULL, ""));
    return trainer;
}

/* A copy of the folder is what a kill at this moment would leave. Its run must go on as if there
 * had been none, and transformers must find a model in it. */
static int check_resumes(void)
{
    sbp_metrics metrics;
    run_program((const char *[]){"cp", "-a", folder, copy, NULL});
    assert_true(sbp_path_exists(sbp_folder_file(test_arena(), copy, SBP_FILE_WEIGHTS)));
    if (sbp_folder_find(test_arena(), sbp_folder_partial(test_arena(), copy, 2)))
        whole_partials++;
    sbp_trainer *trainer = open_run(copy);
    resumed_at[trainer->steps_done]++;
    while (sbp_trainer_steps_left(trainer) > 0) {
        assert_ok(sbp_trainer_step(&metrics, trainer, &test_error));
        assert_true(metrics.loss == losses[metrics.step]);
    }
    sbp_trainer_free(trainer);
    run_program((const char *[]){"rm", "-r", copy, NULL});
    return 0;
}

/* Takes the first step, and then the second with `hook` in place. */
static sbp_status save_second(int (*hook)(void))
{
    sbp_metrics metrics;
    if (!folder) {
        folder = sbp_path_beside(test_arena(), temp_text("marker", ""), "run");
        copy = sbp_print(test_arena(), "%s-copy", folder);
        sbp_trainer *whole = open_run(NULL);
        while (sbp_trainer_step(&metrics, whole, NULL) == SBP_OK)
            losses[metrics.step] = metrics.loss;
        sbp_trainer_free(whole);
    }
    sbp_trainer *trainer = open_run(folder);
    assert_ok(sbp_trainer_step(&metrics, trainer, &test_error));
    before_call = hook;
    sbp_status status = sbp_trainer_step(&metrics, trainer, &test_error);
    before_call = NULL;
    sbp_trainer_free(trainer);
    sbp_error kept = test_error;
    check_resumes();
    run_program((const char *[]){"rm", "-r", folder, NULL});
    test_error = kept;
    return status;
}

static void a_kill_at_any_moment_of_a_save_leaves_a_checkpoint_that_resumes(void **state)
{
    (void)state;
    assert_ok(save_second(check_resumes));
    assert_true(resumed_at[0] == 0 && resumed_at[1] > 50 && resumed_at[2] > 10);
    assert_in_range(whole_partials, 1, 4); /* only once all tensors are written */
}

static int fill_disk(void)
{
    return calls++ >= failing_call ? ENOSPC : 0;
}

static void a_disk_that_fills_at_any_moment_is_named_and_loses_nothing(void **state)
{
    (void)state;
    int failures = 0;
    for (failing_call = 0; failing_call == 0 || calls > failing_call; failing_call += 3) {
        calls = 0;
        sbp_status status = save_second(fill_disk);
        if (status != SBP_OK) {
            assert_refused(status, SBP_ERR_IO, "No space left on device");
            assert_refused(status, SBP_ERR_IO, "is whole, and a run can resume from it");
            failures++;
        }
    }
    assert_true(failures > 20 && resumed_at[0] == 0);
}

static sbp_bytes content_of(const char *path)
{
    sbp_bytes bytes;
    assert_ok(sbp_file_read(&bytes, test_arena(), path, SBP_MOST_FILE_BYTES, &test_error));
    return bytes;
}

static void write_file(const char *path, sbp_bytes bytes)
{
    FILE *file = fopen(path, "wb");
    assert_non_null(file);
    assert_int_equal(fwrite(bytes.data, 1, bytes.size, file), bytes.size);
    assert_int_equal(fclose(file), 0);
}

/* A flipped bit, zeros, a stretch of the step before, two stretches swapped, or a cut. */
static sbp_bytes damaged(sbp_bytes whole, sbp_bytes earlier, uint64_t key)
{
    char *data = sbp_copy(test_arena(), whole.data, whole.size);
    size_t reach = sbp_random(key, 0) % 3 ? whole.size : (size_t)sbp_min((int64_t)whole.size, 2048);
    size_t at = sbp_random(key, 1) % reach;
    size_t length =
        (size_t)sbp_min((int64_t)(whole.size - at), (int64_t)1 << sbp_random(key, 2) % 15);
    size_t other = sbp_random(key, 3) % (whole.size - length + 1);
    switch (sbp_random(key, 4) % 6) {
    case 0:
        memset(data + at, 0, length);
        break;
    case 1:
        if (at + length <= earlier.size)
            memcpy(data + at, earlier.data + at, length);
        break;
    case 2:
        memcpy(data + at, whole.data + other, length);
        memcpy(data + other, whole.data + at, length);
        break;
    case 3:
        return (sbp_bytes){data, at};
    default:
        data[at] = (char)(data[at] ^ 1 << sbp_random(key, 5) % 8);
    }
    return (sbp_bytes){data, whole.size};
}

static void damage_anywhere_is_refused_and_the_whole_checkpoints_stay(void **state)
{
    (void)state;
    enum { TRIES = 600 };
    static const sbp_checkpoint_file files[] = {
        SBP_FILE_CONFIG,  SBP_FILE_WEIGHTS, SBP_FILE_WEIGHTS, SBP_FILE_TOKENIZER_CONFIG,
        SBP_FILE_MOMENTS, SBP_FILE_MOMENTS, SBP_FILE_STATE};
    const char *run = sbp_path_beside(test_arena(), temp_text("marker", ""), "damaged");
    const char *plan = sbp_print(test_arena(), "%s.json", run);
    const char *settings = "train={keep: 3, steps: 3}";
    sbp_trainer *trainer = NULL;
    sbp_metrics metrics;
    assert_ok(try_run(&trainer, run, NULL, settings));
    while (sbp_trainer_steps_left(trainer) > 0)
        assert_ok(sbp_trainer_step(&metrics, trainer, &test_error));
    const char *text = plan_text(sbp_trainer_plan(trainer), SBP_FORMAT_JSON);
    write_file(plan, (sbp_bytes){text, strlen(text)});
    sbp_trainer_free(trainer);
    int refused = 0;
    int named = 0;
    for (uint64_t seed = 0; seed < TRIES; seed++) {
        sbp_checkpoint_file file = files[seed % SBP_COUNT(files)];
        const char *path =
            sbp_folder_file(test_arena(), sbp_folder_step(test_arena(), run, 3), file);
        const sbp_bytes whole = content_of(path);
        const sbp_bytes earlier =
            content_of(sbp_folder_file(test_arena(), sbp_folder_step(test_arena(), run, 2), file));
        const sbp_bytes bad = damaged(whole, earlier, sbp_random(0, seed));
        if (bad.size == whole.size && memcmp(bad.data, whole.data, whole.size) == 0)
            continue;
        write_file(path, bad);
        sbp_status status = try_run(&trainer, run, plan, "train={keep: 1, steps: 6}");
        assert_refused(status, SBP_ERR_INPUT,
                       sbp_print(test_arena(), "the newest whole checkpoint is %s/step-2", run));
        refused++;
        named += strstr(test_error.message, ".weight") && strstr(test_error.message, "checksum");
        write_file(path, whole);
    }
    assert_true(refused > TRIES * 3 / 4 && named > TRIES / 4);
    for (int64_t step = 1; step <= 3; step++) {
        sbp_checkpoint checkpoint;
        assert_ok(sbp_checkpoint_open(&checkpoint, test_arena(),
                                      sbp_folder_step(test_arena(), run, step), &test_error));
    }
    assert_ok(try_run(&trainer, run, plan, settings));
    assert_int_equal(sbp_trainer_steps_done(trainer), 3);
    sbp_trainer_free(trainer);
    run_program((const char *[]){"rm", "-r", run, plan, NULL});
}

static void a_small_disk_is_refused_first_and_keeps_room_for_the_last_save(void **state)
{
    (void)state;
    const char *run = sbp_path_beside(test_arena(), temp_text("marker", ""), "small");
    const char *by_the_clock = "train={save_every: ~, save_interval: 1ns}";
    sbp_trainer *trainer = NULL;
    sbp_metrics metrics;
    assert_ok(try_run(&trainer, NULL, NULL, ""));
    int64_t size_bytes = sbp_checkpoint_bytes(&(int64_t){0}, trainer);
    sbp_trainer_free(trainer);
    free_bytes = size_bytes - 1;
    assert_refused(try_run(&trainer, run, NULL, by_the_clock), SBP_ERR_INPUT, "a checkpoint takes");
    free_bytes = 2 * size_bytes - 1;
    assert_refused(try_run(&trainer, run, NULL, ""), SBP_ERR_INPUT, "space for 2 checkpoints");
    assert_ok(try_run(&trainer, run, NULL, by_the_clock));
    for (int step = 1; step <= STEPS; step++) {
        assert_ok(sbp_trainer_step(&metrics, trainer, &test_error));
        assert_int_equal(metrics.saved, step == STEPS);
    }
    assert_non_null(strstr(sbp_plan_warnings(sbp_trainer_plan(trainer)), "step 1 is not saved"));
    sbp_trainer_free(trainer);
    free_bytes = -1;
    int64_t used_bytes = 0;
    for (sbp_checkpoint_file f = 0; f < SBP_FILES; f++) {
        const char *path =
            sbp_folder_file(test_arena(), sbp_folder_step(test_arena(), run, STEPS), f);
        used_bytes += sbp_path_exists(path) ? (int64_t)content_of(path).size : 0;
    }
    assert_in_range(used_bytes, size_bytes / 2, size_bytes);
    run_program((const char *[]){"rm", "-r", run, NULL});
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_kill_at_any_moment_of_a_save_leaves_a_checkpoint_that_resumes),
        cmocka_unit_test(a_disk_that_fills_at_any_moment_is_named_and_loses_nothing),
        cmocka_unit_test(damage_anywhere_is_refused_and_the_whole_checkpoints_stay),
        cmocka_unit_test(a_small_disk_is_refused_first_and_keeps_room_for_the_last_save),
    };
    start_ranks(argc, argv);
    return stop_ranks(cmocka_run_group_tests(tests, NULL, NULL));
}
