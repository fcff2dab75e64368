/* For tests that train a folder's model on its batch.safetensors. They link with --wrap for the two
 * allocators, and run from the top of the checkout or of gpu-check.sh's archive. */
#ifndef SBP_TESTS_RUNTIME_GOLDEN_H
#define SBP_TESTS_RUNTIME_GOLDEN_H

#include <math.h>

#include "formats/quantity.h"
#include "formats/value.h"
#include "runtime/trainer.h"
#include "tests/support/ranks.h"

enum { STEPS = 5 };

typedef struct {
    double loss[STEPS], grad_norm[STEPS];
} history;

static long allocations;
static size_t device_bytes, last_device_bytes;

/* NOLINTBEGIN(*-reserved-identifier,cert-dcl*): the linker's --wrap gives these names */
void *__real_sbp_alloc(sbp_arena *arena, size_t count, size_t size);
void *__wrap_sbp_alloc(sbp_arena *arena, size_t count, size_t size);
int __real_posix_memalign(void **out, size_t alignment, size_t size);
int __wrap_posix_memalign(void **out, size_t alignment, size_t size);

void *__wrap_sbp_alloc(sbp_arena *arena, size_t count, size_t size)
{
    allocations++;
    return __real_sbp_alloc(arena, count, size);
}

int __wrap_posix_memalign(void **out, size_t alignment, size_t size)
{
    device_bytes += last_device_bytes = size;
    return __real_posix_memalign(out, alignment, size);
}
/* NOLINTEND(*-reserved-identifier,cert-dcl*) */

static inline bool on_gpus(void)
{
    return world.comm->device->gpu != NULL;
}

static inline bool on_stand_in(void)
{
    return strstr(sbp_comm_device(world.comm), "Stand-in") != NULL;
}

/* The stand-in is slow, so it takes only every Nth run. */
static inline int every(int nth)
{
    return on_stand_in() ? nth : 1;
}

static inline int random_plans(void)
{
    int64_t count = 20;
    if (getenv("SBP_TEST_SEEDS"))
        assert_true(sbp_integer_parse(&count, getenv("SBP_TEST_SEEDS")));
    return on_stand_in() ? 2 : (int)count;
}

static inline sbp_trainer *start(sbp_comm *comm, const char *folder, const char *model,
                                 const char *settings)
{
    sbp_config *config = NULL;
    sbp_trainer *trainer = NULL;
    assert_ok(try_config(&config, NULL,
                         sbp_print(test_arena(),
                                   "model={%s}; data.batch='%s/batch.safetensors';"
                                   "train.optimizer={lr: 1e-3, betas: [0.9, 0.999], eps: 1e-8, "
                                   "weight_decay: 0.01, clip_norm: 1}; train.precision=fp32; %s",
                                   model, folder, settings)));
    device_bytes = 0;
    assert_ok(sbp_trainer_create(&trainer, comm, config, NULL, &test_error));
    sbp_config_free(config);
    return trainer;
}

static inline void assert_within(const history *got, const history *expected, double of_loss,
                                 double of_norm, const char *settings)
{
    for (int s = 0; s < STEPS; s++)
        if (!(fabs(got->loss[s] - expected->loss[s]) <= of_loss * expected->loss[s] &&
              fabs(got->grad_norm[s] - expected->grad_norm[s]) <= of_norm * expected->grad_norm[s]))
            fail_msg("%s: step %d has loss %.9g and norm %.9g, not %.9g and %.9g", settings, s + 1,
                     got->loss[s], got->grad_norm[s], expected->loss[s], expected->grad_norm[s]);
}

static inline history read_history(const char *folder, const char *file)
{
    const char *path = sbp_print(test_arena(), "%s/%s", folder, file);
    const sbp_value *root = NULL;
    sbp_bytes text;
    history h;
    assert_ok(sbp_file_read(&text, test_arena(), path, SBP_MOST_FILE_BYTES, &test_error));
    assert_ok(sbp_json_parse(&root, test_arena(), text, path, &test_error));
    for (int s = 0; s < STEPS; s++) {
        h.loss[s] = strtod(sbp_value_get(root, "loss")->members.at[s].value->text, NULL);
        h.grad_norm[s] = strtod(sbp_value_get(root, "grad_norm")->members.at[s].value->text, NULL);
    }
    return h;
}

#endif
