#include <string.h>

#include "report/fold.h"
#include "report/plan_file/plan_file.h"
#include "tests/support/support.h"

#define MODEL GOLDEN "/gated"
#define SETTINGS "cluster.device=cpu; train={global_batch: 8, sequence_length: 16}; "
#define RANDOM SETTINGS "train.accumulation=2; parallel={mesh: 2x2, strategy: random, seed: 5}"

static sbp_status read_plan(sbp_plan **out, const char *text, const char *settings)
{
    sbp_config *config = NULL;
    assert_ok(try_config(&config, MODEL, settings));
    sbp_status status = sbp_plan_read(out, sbp_arena_child(test_arena()),
                                      (sbp_plan_input){.config = config, .plan_file = "p.json"},
                                      (sbp_bytes){text, strlen(text)}, &test_error);
    sbp_config_free(config);
    return status;
}

static const char *saved(const char *path, const char *settings, sbp_format format)
{
    sbp_plan *plan = plan_of(path, settings);
    const char *text = plan_text(plan, format);
    sbp_plan_free(plan);
    return text;
}

static const char *replaced(const char *text, const char *before, const char *after)
{
    const char *at = strstr(text, before);
    assert_non_null(at);
    return sbp_print(test_arena(), "%.*s%s%s", (int)(at - text), text, after, at + strlen(before));
}

static void a_plan_is_read_back_whole_and_the_same_input_gives_the_same_bytes(void **state)
{
    (void)state;
    const char *text = saved(MODEL, RANDOM, SBP_FORMAT_JSON);
    sbp_plan *plan = NULL;
    assert_string_equal(text, saved(MODEL, RANDOM, SBP_FORMAT_JSON));
    assert_ok(read_plan(&plan, text, SETTINGS));
    plan->found.lower_bound_ns = plan->found.objective_ns; /* a file proves nothing */
    sbp_plan *searched = plan_of(MODEL, RANDOM);
    plan->baselines = searched->baselines;
    plan->bound_ns = searched->bound_ns;
    assert_string_equal(plan_text(plan, SBP_FORMAT_JSON), text);
    sbp_plan_free(searched);
}

static void a_plan_keeps_its_routes_on_another_cluster(void **state)
{
    (void)state;
    sbp_plan *made = plan_of(MODEL, RANDOM "; cluster={nodes: 2, network: 1Mb/s}");
    sbp_plan *local = plan_of(MODEL, RANDOM);
    sbp_plan *read = NULL;
    assert_ok(read_plan(&read, plan_text(made, SBP_FORMAT_JSON), SETTINGS));
    assert_int_not_equal(local->schedule.instructions.count, made->schedule.instructions.count);
    assert_int_equal(read->schedule.instructions.count, made->schedule.instructions.count);
    sbp_plan_free(made);
    sbp_plan_free(local);
}

static void a_stale_or_edited_plan_is_refused(void **state)
{
    (void)state;
    static const char *const edits[][3] = {
        {"sbp-plan", "other", "p.json: this is not a plan"},
        {"\"version\": 1", "\"version\": 2", "version \"2\""},
        {"\"stages\": 1", "\"stages\": 2", "boundaries: it must list 1"},
        {"\"accumulation\": 2", "\"accumulation\": 3", "8 samples do not make 3"},
        {"\"mesh\": [2]", "\"mesh\": [2, 2]", "mesh 2x2 is 2-D"},
        {"\"mesh\": [2]", "\"mesh\": [2", "p.json:5: not valid JSON"},
        {"\"layout\": \"(B)\"", "\"layout\": \"(P)\"", "shared.weight: layout cannot be (P)"},
        {"\"kept\"", "\"keep\"", "unknown key keep"},
        {"\"kept\"", "\"constant\"", "kept: a layout is missing"},
        {"\"accumulation\"", "\"accumulate\"", "accumulation is missing"},
        {"\"stage\": 0", "\"stage\": 3", "its stage must be 0"},
        {"\"tensor\": \"input_ids\"", "\"tensor\": \"labels\"", "operand 0 is input_ids"},
        {"\"collective\": \"", "\"collective\": \"no_", "do not lead from"},
        {"{\"tensor\": \"input_ids\", \"layout\": \"(S(0))\"}",
         "{\"tensor\": \"input_ids\", \"layout\": \"(B)\"}",
         "encoder.embed_tokens: (B), (B) -> (S(0)) is not a valid signature"},
        {"\"type\": \"linear\"", "\"type\": \"matmul\"", "in the model this is a linear"},
        {"\"purpose\": \"reduce\"", "\"purpose\": \"fun\"", "unknown purpose"},
        {"\"reduce\", \"from\": \"(P)\"", "\"reduce\", \"from\": \"(P(max))\"", "do not lead from"},
    };
    const char *text =
        saved(MODEL, SETTINGS "train.accumulation=2; parallel={mesh: 2, strategy: data}",
              SBP_FORMAT_JSON);
    sbp_plan *plan = NULL;
    for (int i = 0; i < SBP_COUNT(edits); i++)
        assert_refused(read_plan(&plan, replaced(text, edits[i][0], edits[i][1]), SETTINGS),
                       SBP_ERR_INPUT, edits[i][2]);
    assert_ok(read_plan(&plan, text, SETTINGS "parallel.mesh=2; train.accumulation=4"));
    assert_non_null(
        strstr(plan_text(plan, SBP_FORMAT_JSON),
               sbp_print(test_arena(), "\"step_seconds\": %.9f,", sbp_plan_step_seconds(plan))));
    assert_string_equal(
        sbp_plan_warnings(plan),
        "--set train.accumulation: train.accumulation is ignored: the plan file settles it\n");
    assert_refused(read_plan(&plan, text, SETTINGS "model.num_layers=3"), SBP_ERR_INPUT,
                   "5 layers; the plan was made for another model");
    assert_refused(read_plan(&plan, text, SETTINGS "model.num_layers=1"), SBP_ERR_INPUT,
                   "the model has no \"encoder.block.1");
    assert_refused(read_plan(&plan, text, SETTINGS "model.d_ff=50"), SBP_ERR_INPUT,
                   "(48,32) here and (50,32) in the model");
    assert_refused(read_plan(&plan, text, SETTINGS "cluster.memory=1KiB"), SBP_ERR_INFEASIBLE,
                   "does not fit");
}

static void names_fold_into_globs_that_match_one_layout(void **state)
{
    (void)state;
    static const char *const names[] = {"enc.0.q.weight", "enc.1.q.weight", "dec.0.q.weight",
                                        "dec.1.q.weight", "enc.0.k.weight", "dec.0.k.weight",
                                        "enc.0.v.weight", "enc.1.v.weight", "loss"};
    static const char *const folded[] = {"enc.*.q.weight", "enc.*.q.weight", "dec.*.q.weight",
                                         "dec.*.q.weight", "*.k.weight",     "*.k.weight",
                                         "enc.0.v.weight", "enc.1.v.weight", "loss"};
    const void *a = names;
    const void *b = folded;
    const char **globs = sbp_fold_names(
        test_arena(), names, (const void *[]){a, a, b, b, a, a, a, b, a}, SBP_COUNT(names));
    for (int i = 0; i < SBP_COUNT(names); i++)
        assert_string_equal(globs[i], folded[i]);
}

static void the_report_is_one_screen_with_every_part(void **state)
{
    (void)state;
    static const char *const parts[] = {"274,666,752 parameters",
                                        "= compute",
                                        "+ communication",
                                        "of 7.98 GiB usable",
                                        "Gap",
                                        "set parallel.target",
                                        "are stored as",
                                        "optimizer state",
                                        "*.wi_0",
                                        "Costliest reshards",
                                        "\n  data ",
                                        "\n  megatron "};
    static const char *const settings[] = {"", "parallel.strategy=megatron",
                                           "train={global_batch: 2, accumulation: 1}"};
    for (int s = 0; s < SBP_COUNT(settings); s++) {
        const char *text = saved(MT5_CONFIG, settings[s], SBP_FORMAT_TEXT);
        int lines = 0;
        for (int i = 0; i < SBP_COUNT(parts); i++)
            assert_non_null(strstr(text, parts[i]));
        for (const char *line = text; *line; line += strcspn(line, "\n") + 1, lines++)
            assert_in_range(strcspn(line, "\n"), 0, 100);
        assert_in_range(lines, 20, 56);
    }
}

static void a_later_releases_values_are_refused(void **state)
{
    (void)state;
    sbp_plan *plan = plan_of(MODEL, RANDOM);
    assert_refused(sbp_plan_write(stdout, plan, SBP_FORMAT_JSON + 1, &test_error), SBP_ERR_INPUT,
                   "knows no format 2; is the program built for a later release?");
    assert_refused(
        sbp_plan_explain(stdout, plan, "labels", SBP_EXPLAIN_ALL + 1, SBP_FORMAT_TEXT, &test_error),
        SBP_ERR_INPUT, "knows no scope 2");
    sbp_plan_free(plan);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_plan_is_read_back_whole_and_the_same_input_gives_the_same_bytes),
        cmocka_unit_test(a_plan_keeps_its_routes_on_another_cluster),
        cmocka_unit_test(a_stale_or_edited_plan_is_refused),
        cmocka_unit_test(names_fold_into_globs_that_match_one_layout),
        cmocka_unit_test(the_report_is_one_screen_with_every_part),
        cmocka_unit_test(a_later_releases_values_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
