/* Saves, stopped or failed at each of their calls to the filesystem. On one rank. */
#include <errno.h>
#include <math.h>
#include <spawn.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "runtime/checkpoint/folder.h"
#include "runtime/trainer.h"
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
    errno = error ? error : errno;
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
/* NOLINTEND(*-reserved-identifier,cert-dcl*,bugprone-macro-parentheses) */

static void run_program(const char *const *argv)
{
    pid_t child = 0;
    int status = -1;
    assert_int_equal(posix_spawnp(&child, argv[0], NULL, NULL, (char *const *)argv, NULL), 0);
    waitpid(child, &status, 0);
    assert_int_equal(status, 0);
}

static sbp_trainer *open_run(const char *path)
{
    sbp_config *config = NULL;
    sbp_trainer *trainer = NULL;
    sbp_trainer_options options = {1, .save_folder = path, .resume_folder = path};
    assert_ok(try_config(
        &config, SBP_SOURCE_DIR "/configs/t5_tiny.yaml",
        "model={d_model: 8, d_kv: 2, d_ff: 8, num_layers: 1}; data.validation=0;"
        "train={steps: 4, global_batch: 2, sequence_length: 16, save_every: 1, keep: 1}"));
    assert_ok(sbp_trainer_create(&trainer, world.comm, config, &options, &test_error));
    sbp_config_free(config);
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

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_kill_at_any_moment_of_a_save_leaves_a_checkpoint_that_resumes),
        cmocka_unit_test(a_disk_that_fills_at_any_moment_is_named_and_loses_nothing),
    };
    start_ranks(argc, argv);
    return stop_ranks(cmocka_run_group_tests(tests, NULL, NULL));
}
