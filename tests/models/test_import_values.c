/* Runs model files through the mappings and the reference functions, against recorded outputs.
 * A case is a folder in the form of ONNX's own tests: a model, and test_data_set_0/ with input_N.pb
 * and output_N.pb. Without arguments it runs ONNX's tests. Those that are given must all be mapped.
 */
#include <float.h>
#include <glob.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "models/import/importer.h"
#include "models/import/model_file.h"
#include "tests/support/support.h"

typedef enum { AGREES, UNMAPPED, DIFFERS, VERDICTS } verdict;

typedef struct {
    sbp_expr *found;
    const sbp_file_tensor *expected;
    sbp_text difference;
} comparison;

static char **given;

static unsigned char *put_field(unsigned char *at, int field, size_t size)
{
    *at++ = (unsigned char)(field << 3 | 2);
    for (int shift = 0; shift < 35; shift += 7)
        *at++ = (unsigned char)((size >> shift & 0x7f) | (shift < 28 ? 0x80 : 0));
    return at;
}

/* As the one initializer of a model. NULL if there is no such file, or it holds no tensor. */
static const sbp_file_node *read_tensor(sbp_arena *arena, const char *folder, const char *kind,
                                        int index)
{
    enum { GRAPH = 7, INITIALIZER = 5, HEADER_BYTES = 6 };
    sbp_model_file *file = SBP_NEW(arena, sbp_model_file, 1);
    sbp_bytes tensor;
    file->path = sbp_print(arena, "%s/test_data_set_0/%s_%d.pb", folder, kind, index);
    if (sbp_file_map(&tensor, arena, file->path, NULL) != SBP_OK)
        return NULL;
    size_t size = tensor.size + HEADER_BYTES;
    unsigned char *model = sbp_alloc(arena, size + HEADER_BYTES, 1);
    memcpy(put_field(put_field(model, GRAPH, size), INITIALIZER, tensor.size), tensor.data,
           tensor.size);
    return sbp_onnx_read(file, arena, (sbp_bytes){(char *)model, size + HEADER_BYTES}, NULL) ==
                   SBP_OK
               ? file->graph.nodes.at
               : NULL;
}

/* The inputs become variables, which have values and are not taken for attributes. */
static void feed(sbp_model_file *file, sbp_arena *arena, const char *folder)
{
    const sbp_file_node *tensor = NULL;
    for (int i = 0; (tensor = read_tensor(arena, folder, "input", i)); i++)
        for (int n = 0; n < file->graph.nodes.count; n++) {
            sbp_file_node *node = &file->graph.nodes.at[n];
            if (node->kind == SBP_FILE_OP ||
                (*tensor->name ? strcmp(tensor->name, node->outputs.at[0]) != 0
                               : node->kind != SBP_FILE_INPUT))
                continue;
            node->kind = SBP_FILE_VARIABLE;
            node->stored = tensor->stored;
            break;
        }
}

static void compare(sbp_importer *im, void *context)
{
    comparison *c = context;
    if (!sbp_shape_equal(&c->found->shape, &c->expected->shape)) {
        sbp_text_add(&c->difference, "shape %s, expected %s", sbp_shape_text(&c->found->shape).text,
                     sbp_shape_text(&c->expected->shape).text);
        return;
    }
    if (c->found->made_by && c->found->made_by->def->updates) /* which is never folded */
        c->found->depends = SBP_ON_WEIGHTS;
    const sbp_numbers found = sbp_expr_numbers(im, c->found);
    for (int i = 0; i < found.count && !*c->difference.text; i++) {
        double expected = sbp_file_tensor_at(c->expected, i);
        if (fabs(expected) > FLT_MAX) /* no plan has fp64 */
            expected *= INFINITY;
        if (found.at[i] != expected && !(isnan(found.at[i]) && isnan(expected)) &&
            !(fabs(found.at[i] - expected) <= 1e-4 + 1e-3 * fabs(expected)))
            sbp_text_add(&c->difference, "element %d is %g, expected %g", i, found.at[i], expected);
    }
}

static verdict run_case(const char **why, sbp_arena *arena, const char *path)
{
    const char *folder = sbp_path_beside(arena, path, ".");
    const sbp_model_file *file = NULL;
    const sbp_file_node *expected = NULL;
    sbp_importer *im = NULL;
    assert_ok(sbp_model_file_read(&file, arena, path, NULL, &test_error));
    feed((sbp_model_file *)file, arena, folder);
    assert_ok(sbp_importer_walk(&im, arena, arena, file, &(sbp_import_options){0}, &test_error));
    *why = "it has no outputs";
    int o = 0;
    for (; (expected = read_tensor(arena, folder, "output", o)); o++) {
        const sbp_scope_slot *slot = sbp_importer_slot(
            &im->top, *expected->name ? expected->name : file->graph.outputs.at[o]);
        if (!slot || expected->stored->absence)
            return UNMAPPED;
        comparison c = {.found = slot->expr, .expected = expected->stored};
        im->run = slot->run;
        const sbp_fault *fault =
            c.found->fault ? c.found->fault : sbp_importer_try(im, compare, &c);
        *why =
            fault ? fault->message : sbp_print(arena, "%s: %s", expected->name, c.difference.text);
        if (fault || *c.difference.text)
            return fault ? UNMAPPED : DIFFERS;
    }
    return o ? AGREES : UNMAPPED;
}

static void run_cases(int count[VERDICTS], char **paths)
{
    for (; *paths; paths++) {
        sbp_arena *arena = sbp_arena_create();
        const char *why = NULL;
        /* These cases store their bf16 as integers. */
        verdict v = !given && strstr(*paths, "BFLOAT16") ? UNMAPPED : run_case(&why, arena, *paths);
        if (v == DIFFERS || (v == UNMAPPED && given))
            print_error("%s %s: %s\n", v == DIFFERS ? "DIFFERS" : "UNMAPPED", *paths, why);
        count[v]++;
        sbp_arena_free(arena);
    }
    print_message("%d agree, %d are not mapped, %d differ\n", count[AGREES], count[UNMAPPED],
                  count[DIFFERS]);
}

static void outputs_are_the_recorded_ones(void **state)
{
    int count[VERDICTS] = {0};
    glob_t found = {0};
    (void)state;
    if (!given && glob(SBP_ONNX_TESTS "/[np]*/*/model.onnx", 0, NULL, &found) != 0)
        skip();
    run_cases(count, given ? given : found.gl_pathv);
    globfree(&found);
    assert_int_equal(count[DIFFERS], 0);
    assert_true(given ? !count[UNMAPPED] : count[AGREES] >= 849);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(outputs_are_the_recorded_ones)};
    given = argc > 1 ? argv + 1 : NULL;
    return cmocka_run_group_tests(tests, NULL, NULL);
}
