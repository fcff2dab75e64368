/* Fails each of planning's own allocations in turn. Under ASan this also finds leaks on those
 * paths. */
#include "tests/support/support.h"

static long allocations_left = -1; /* negative: none fails */

/* NOLINTBEGIN(*-reserved-identifier,cert-dcl*): the linker's --wrap gives these names */
void *__real_calloc(size_t count, size_t size);
void *__wrap_calloc(size_t count, size_t size);

void *__wrap_calloc(size_t count, size_t size)
{
    return allocations_left >= 0 && allocations_left-- == 0 ? NULL : __real_calloc(count, size);
}
/* NOLINTEND(*-reserved-identifier,cert-dcl*) */

static void planning_reports_every_allocation_failure(void **state)
{
    (void)state;
    FILE *sink = fopen("/dev/null", "w");
    int failures = 0;
    /* Under ASan every object is an allocation of its own, so the steps grow. */
    for (long nth = 0;; nth += 1 + nth / 200, failures++) {
        sbp_plan *plan = NULL;
        allocations_left = nth;
        sbp_status status =
            try_plan(&plan, GOLDEN "/uneven",
                     "cluster.device=cpu; parallel={mesh: 2, pins: {labels: B}}", NULL);
        assert_true((status == SBP_OK) == (plan != NULL));
        if (status == SBP_OK)
            status = sbp_plan_write(sink, plan, SBP_FORMAT_TEXT, &test_error);
        bool fired = allocations_left < 0;
        allocations_left = -1;
        sbp_plan_free(plan);
        if (!fired) {
            assert_ok(status);
            break;
        }
        assert_refused(status, SBP_ERR_NOMEM, "out of memory");
    }
    assert_true(failures > 100);
    fclose(sink);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(planning_reports_every_allocation_failure),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
