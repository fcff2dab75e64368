/* Each family against transformers: the parameters' names and shapes, and the loss that
 * the graph gives when its ops' reference functions run it. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "formats/value.h"
#include "planner/plan.h"
#include "tests/support/support.h"

enum { SAMPLES = 2, LENGTH = 5, VOCABULARY = 11 };

/* Calls `check` with each tiny model's settings, and with what transformers says of it. */
static void for_each_model(void (*check)(const char *settings, const sbp_value *expected))
{
    const char *path = SBP_SOURCE_DIR "/tests/data/models/expected.json";
    const sbp_value *models = NULL;
    sbp_bytes text;
    assert_ok(sbp_file_read(&text, test_arena(), path, SBP_MOST_FILE_BYTES, &test_error));
    assert_ok(sbp_json_parse(&models, test_arena(), text, path, &test_error));
    assert_true(models->members.count >= 10);
    for (int m = 0; m < models->members.count; m++) {
        const sbp_value *expected = models->members.at[m].value;
        check(sbp_print(test_arena(),
                        "cluster.device=h100; train.global_batch=%d; train.sequence_length=%d; %s",
                        SAMPLES, LENGTH, sbp_value_get(expected, "settings")->text),
              expected);
    }
}

static void check_parameters(const char *settings, const sbp_value *expected)
{
    sbp_plan *plan = plan_of(NULL, settings);
    const sbp_graph *graph = plan->request.graph;
    const sbp_value *shapes = sbp_value_get(expected, "shapes");
    int64_t count = 0;
    for (int p = 0; p < shapes->members.count; p++) {
        const sbp_member *parameter = &shapes->members.at[p];
        sbp_shape shape = shape_of(parameter->value->text);
        int found = sbp_graph_find(graph, parameter->key);
        if (found < 0 || !sbp_shape_equal(&graph->tensors.at[found].shape, &shape))
            fail_msg("%s lacks %s of shape %s", settings, parameter->key, parameter->value->text);
        count += sbp_shape_elements(&shape);
    }
    assert_int_equal(sbp_graph_parameter_count(graph), count);
    assert_int_equal(sbp_graph_trainable_count(graph),
                     strtoll(sbp_value_get(expected, "trainable")->text, NULL, 10));
    sbp_plan_free(plan);
}

static void parameters_have_the_names_and_shapes_of_transformers(void **state)
{
    (void)state;
    for_each_model(check_parameters);
}

static double source_value(const sbp_tensor *tensor, int64_t i, int64_t first_position)
{
    const char *name = tensor->name;
    int64_t seed = 0;
    for (const char *c = name; *c; c++)
        seed += *c;
    if (tensor->kind == SBP_TENSOR_PARAMETER || tensor->is_constant)
        return 0.5 * sin(0.37 * (double)i * (double)i + (double)seed);
    if (strstr(name, "input_ids") || strcmp(name, "labels") == 0)
        return (double)((i * i + seed) % VOCABULARY);
    return strcmp(name, "token_type_ids") == 0   ? (double)((i * i + seed) % 2)
           : strcmp(name, "position_ids") == 0   ? (double)(first_position + i)
           : strcmp(name, "label_count") == 0    ? SAMPLES * LENGTH
           : strcmp(name, "sentence_count") == 0 ? SAMPLES
                                                 : 1; /* the mask, and the sentences' labels */
}

/* With no dropout. OPT and RoBERTa count positions from 2. */
static double evaluate(const sbp_model *model, const sbp_graph *graph)
{
    int64_t first_position = model->facts.extra_positions + model->facts.reserved_positions;
    double **values = SBP_NEW(test_arena(), double *, graph->tensors.count);
    for (int t = 0; t < graph->tensors.count; t++) {
        const sbp_tensor *tensor = &graph->tensors.at[t];
        values[t] = SBP_NEW(test_arena(), double, sbp_shape_elements(&tensor->shape));
        for (int64_t i = 0; i < sbp_shape_elements(&tensor->shape); i++)
            values[t][i] = source_value(tensor, i, first_position);
    }
    for (int index = 0; index < graph->ops.count; index++) {
        sbp_op op = graph->ops.at[index];
        sbp_attrs attrs;
        memcpy(&attrs, op.attr, sizeof attrs);
        sbp_call call = {
            .inputs = op.rule->inputs, .attr = attrs.slot, .table = op.table, .rule = op.rule};
        for (int a = 0; a < SBP_MAX_ATTRS && op.def->attr[a].name; a++)
            if (strcmp(op.def->attr[a].name, "rate") == 0 ||
                strcmp(op.def->attr[a].name, "dropout") == 0)
                attrs.slot[a] = 0;
        for (int o = 0; o < op.rule->operands; o++)
            call.operand[o] = (sbp_view){.data = values[op.tensor[o]],
                                         .shard.shape = op.rule->shape[o],
                                         .whole.shape = op.rule->shape[o]};
        op.def->reference(&call);
    }
    return values[graph->loss][0];
}

/* transformers computes norms, angles and routing in fp32. */
static void check_loss(const char *settings, const sbp_value *expected)
{
    static const char *const kinds[] = {"fused", "plain"};
    const char *theirs = sbp_value_get(expected, "loss")->text;
    for (int k = 0; k < SBP_COUNT(kinds); k++) {
        sbp_plan *plan =
            plan_of(NULL, sbp_print(test_arena(), "train.attention=%s; %s", kinds[k], settings));
        double loss = evaluate(plan->request.model, plan->request.graph);
        if (!(fabs(loss - strtod(theirs, NULL)) < 3e-7))
            fail_msg("%s, %s, has a loss of %.12g, not %s", settings, kinds[k], loss, theirs);
        sbp_plan_free(plan);
    }
}

static void graphs_compute_the_loss_of_transformers(void **state)
{
    (void)state;
    for_each_model(check_loss);
}

/* The counts are those of transformers' models with the same configs. */
static void defaults_are_those_of_transformers(void **state)
{
    (void)state;
    static const struct {
        const char *type;
        int64_t count;
    } models[] = {{"gpt2", 124439808},    {"llama", 6738415616}, {"mistral", 7241732096},
                  {"qwen2", 12049846272}, {"bert", 110106428},   {"albert", 223158450}};
    for (int i = 0; i < SBP_COUNT(models); i++) {
        sbp_plan *plan = plan_of(
            NULL,
            sbp_print(
                test_arena(),
                "cluster={device: h100, memory: 1TB}; train.sequence_length=8; model.model_type=%s",
                models[i].type));
        assert_int_equal(sbp_graph_parameter_count(plan->request.graph), models[i].count);
        sbp_plan_free(plan);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(parameters_have_the_names_and_shapes_of_transformers),
        cmocka_unit_test(graphs_compute_the_loss_of_transformers),
        cmocka_unit_test(defaults_are_those_of_transformers),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
