/* Fails each of planning's own allocations in turn. Under ASan this also finds leaks on those
 * paths. */
#include <stdlib.h>

#include "sbp/diagnose.h"
#include "sbp/saved.h"
#include "sbp/solve.h"
#include "tests/support/support.h"

static _Atomic long allocations_left = -1; /* negative: none fails */

/* NOLINTBEGIN(*-reserved-identifier,cert-dcl*): the linker's --wrap gives these names */
void *__real_calloc(size_t count, size_t size);
void *__wrap_calloc(size_t count, size_t size);

void *__real_realloc(void *memory, size_t size);
void *__wrap_realloc(void *memory, size_t size);

static bool fails(void)
{
    return allocations_left >= 0 && allocations_left-- == 0;
}

void *__wrap_calloc(size_t count, size_t size)
{
    return fails() ? NULL : __real_calloc(count, size);
}

void *__wrap_realloc(void *memory, size_t size)
{
    return fails() ? NULL : __real_realloc(memory, size);
}
/* NOLINTEND(*-reserved-identifier,cert-dcl*) */

static sbp_status plan_and_explain(FILE *sink, bool explains)
{
    sbp_plan *plan = NULL;
    sbp_status status = try_plan(&plan, GOLDEN "/uneven",
                                 "cluster.device=cpu; parallel={mesh: 2, pins: {labels: B}}", NULL);
    assert_true((status == SBP_OK) == (plan != NULL));
    if (status == SBP_OK)
        status = explains ? sbp_plan_explain(sink, plan, "labels", SBP_EXPLAIN_BEST,
                                             SBP_FORMAT_TEXT, &test_error)
                          : sbp_plan_write(sink, plan, SBP_FORMAT_TEXT, &test_error);
    sbp_plan_free(plan);
    return status;
}

/* The search chooses the mesh and the stages. */
static sbp_status search(FILE *sink, bool is_built_in)
{
    sbp_plan *plan = NULL;
    sbp_status status =
        try_plan(&plan, is_built_in ? GOLDEN "/uneven" : SBP_SOURCE_DIR "/tests/fuzz/model.yaml",
                 "cluster={device: h100, devices_per_node: 2}", NULL);
    if (status == SBP_OK)
        status = sbp_plan_write_problem(sink, plan, &test_error);
    sbp_plan_free(plan);
    return status;
}

static const char *model_file;

static sbp_status import(FILE *sink, bool plans)
{
    sbp_config *config = NULL;
    sbp_plan *plan = NULL;
    sbp_status status = try_config(&config, model_file, "cluster.device=cpu; parallel.mesh=2");
    if (status == SBP_OK)
        status = plans ? sbp_plan_create(&plan, config, NULL, &test_error)
                       : sbp_inspect_write(sink, config, SBP_INSPECT_NAMES | SBP_INSPECT_FUSION,
                                           SBP_FORMAT_JSON, &test_error);
    sbp_plan_free(plan);
    sbp_config_free(config);
    return status;
}

static sbp_status diagnose(FILE *sink, bool reads_log)
{
    sbp_config *config = NULL;
    sbp_findings *findings = NULL;
    sbp_status status = try_config(&config, GOLDEN "/uneven",
                                   "cluster.device=cpu; parallel={mesh: 2, pins: {'*.act': P}}");
    if (status == SBP_OK)
        status = reads_log ? sbp_diagnose_log(&findings,
                                              SBP_SOURCE_DIR "/tests/data/logs/matmul-1d-rows.log",
                                              NULL, &test_error)
                           : sbp_diagnose_config(&findings, config, NULL, &test_error);
    assert_true((status == SBP_OK) == (findings != NULL));
    if (status == SBP_OK)
        status = sbp_findings_write(sink, findings, SBP_FORMAT_TEXT, &test_error);
    sbp_findings_free(findings);
    sbp_config_free(config);
    return status;
}

static sbp_plan *made; /* once, with its file */
static char *saved;

static sbp_status show_and_export(FILE *sink, bool as_json)
{
    sbp_format format = as_json ? SBP_FORMAT_JSON : SBP_FORMAT_TEXT;
    sbp_saved_plan *plan = NULL;
    sbp_status status = sbp_plan_write_html(sink, made, &test_error);
    if (status == SBP_OK)
        status = sbp_saved_plan_create(&plan, "plan", saved, &test_error);
    for (int i = 0; i < 2 && status == SBP_OK; i++)
        status = sbp_saved_plan_export(sink, sink, plan, i ? "megatron-nearest" : "jax", format,
                                       &test_error);
    if (status == SBP_OK)
        status = sbp_saved_plan_diff(sink, plan, plan, format, &test_error);
    sbp_saved_plan_free(plan);
    return status;
}

/* Its search runs on other threads. The limit takes branching to settle. */
static sbp_status read_and_solve(FILE *sink, bool has_two_threads)
{
    sbp_problem *problem = NULL;
    sbp_answer *answer = NULL;
    sbp_status status =
        sbp_problem_read(&problem, SBP_SOURCE_DIR "/examples/problem.json", &test_error);
    if (status == SBP_OK)
        status = sbp_problem_solve(
            &answer, problem, &(sbp_solve_options){.version = 1, .threads = 1 + has_two_threads},
            &test_error);
    assert_true((status == SBP_OK) == (answer != NULL));
    if (status == SBP_OK)
        status = sbp_answer_write(sink, answer, SBP_FORMAT_JSON, &test_error);
    sbp_answer_free(answer);
    sbp_problem_free(problem);
    return status;
}

/* Under ASan every object is an allocation of its own, so the steps grow: by one `part`. */
static void fail_in_turn(sbp_status (*job)(FILE *, bool), bool variant, long part)
{
    FILE *sink = fopen("/dev/null", "w");
    int failures = 0;
    for (long nth = 0;; nth += 1 + nth / part, failures++) {
        allocations_left = nth;
        sbp_status status = job(sink, variant);
        bool fired = allocations_left < 0;
        allocations_left = -1;
        if (!fired) {
            assert_ok(status);
            break;
        }
        assert_refused(status, SBP_ERR_NOMEM, "out of memory");
    }
    assert_true(failures > 5);
    fclose(sink);
}

static void planning_reports_every_allocation_failure(void **state)
{
    (void)state;
    fail_in_turn(plan_and_explain, false, 200);
    fail_in_turn(plan_and_explain, true, 10);
}

static void searching_reports_every_allocation_failure(void **state)
{
    (void)state;
    fail_in_turn(search, false, 100);
    fail_in_turn(search, true, 10);
}

static void importing_reports_every_allocation_failure(void **state)
{
    (void)state;
    const char *const files[] = {
        temp_text(
            "m.pbtxt",
            "node {name: 'x' op: 'Placeholder' attr {key: 'shape' value {shape {dim {size: 8}}}}}"
            "node {name: 'y' op: 'Relu' input: 'x'}"),
        temp_text(
            "m.xml",
            "<net version='11'><layers><layer id='0' name='x' type='Parameter'><data shape='8'/>"
            "<output><port id='0' precision='FP32'><dim>8</dim></port></output></layer>"
            "<layer id='1' name='y' type='ReLU'><input><port id='0'/></input><output><port "
            "id='1'><dim>8</dim></port></output></layer>"
            "<layer id='2' name='z' type='Result'><input><port "
            "id='0'/></input></layer></layers><edges>"
            "<edge from-layer='0' from-port='0' to-layer='1' to-port='0'/>"
            "<edge from-layer='1' from-port='1' to-layer='2' to-port='0'/></edges></net>"),
        SBP_ONNX_TESTS "/pytorch-converted/test_Linear/model.onnx"};
    for (int f = 0; f < SBP_COUNT(files); f++) {
        sbp_config *config = NULL;
        model_file = files[f];
        if (f > 0 && sbp_config_create(&config, model_file, &test_error) != SBP_OK) {
            print_message("skipped: %s\n", test_error.message);
            continue;
        }
        sbp_config_free(config);
        fail_in_turn(import, false, 1000);
        fail_in_turn(import, true, 1000);
    }
}

static void diagnosis_reports_every_allocation_failure(void **state)
{
    (void)state;
    fail_in_turn(diagnose, true, 50);
    fail_in_turn(diagnose, false, 10);
}

static void pages_and_exports_report_every_allocation_failure(void **state)
{
    size_t size = 0;
    FILE *file = open_memstream(&saved, &size);
    (void)state;
    assert_ok(try_plan(&made, GOLDEN "/uneven",
                       "cluster.device=cpu; parallel={mesh: 2, target: megatron}", NULL));
    assert_ok(sbp_plan_write(file, made, SBP_FORMAT_JSON, &test_error));
    fclose(file);
    fail_in_turn(show_and_export, false, 50);
    sbp_plan_free(made);
    free(saved);
}

static void solving_reports_every_allocation_failure(void **state)
{
    (void)state;
    fail_in_turn(read_and_solve, false, 200);
    fail_in_turn(read_and_solve, true, 20);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(planning_reports_every_allocation_failure),
        cmocka_unit_test(searching_reports_every_allocation_failure),
        cmocka_unit_test(importing_reports_every_allocation_failure),
        cmocka_unit_test(solving_reports_every_allocation_failure),
        cmocka_unit_test(diagnosis_reports_every_allocation_failure),
        cmocka_unit_test(pages_and_exports_report_every_allocation_failure),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
