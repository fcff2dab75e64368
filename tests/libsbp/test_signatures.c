#include <string.h>

#include "libsbp/base/random.h"
#include "libsbp/op.h"
#include "libsbp/signature.h"
#include "tests/support/support.h"

typedef struct {
    const char *text; /* "(S(0), B) (B, B) -> (S(0), B)" */
    const char *rejection;
} candidate;

typedef struct {
    sbp_rule rule;
    SBP_LIST(candidate) all;
    int valid;
} listing;

static void note(void *context, const sbp_signature *signature, const char *rejection)
{
    listing *l = context;
    sbp_text text = {0};
    for (int o = 0; o < l->rule.operands; o++)
        sbp_text_add(&text, "%s%s",
                     o == 0                ? ""
                     : o == l->rule.inputs ? " -> "
                                           : " ",
                     sbp_layout_text(&signature->layout[o]).text);
    *SBP_PUSH(test_arena(), l->all) =
        (candidate){sbp_print(test_arena(), "%s", text.text),
                    rejection ? sbp_print(test_arena(), "%s", rejection) : NULL};
    l->valid += !rejection;
}

static listing list(const char *op, const sbp_shape *inputs, int count, const sbp_shape *to,
                    const char *mesh_text)
{
    listing l = {0};
    const sbp_op_def *def = NULL;
    sbp_mesh mesh = mesh_of(mesh_text);
    assert_ok(sbp_op_find(&def, op, &test_error));
    assert_ok(sbp_op_bind(&l.rule, def, inputs, count, to, NULL, &test_error));
    sbp_signatures_visit(&l.rule, &mesh, true, note, &l);
    return l;
}

static listing reshape(const char *from, const char *to, const char *mesh)
{
    sbp_shape shapes[] = {shape_of(from), shape_of(to)};
    return list("reshape", shapes, 1, &shapes[1], mesh);
}

/* "valid", the reason for the rejection, or "absent", for the candidates that start with `text`. */
static const char *verdict(const listing *l, const char *text)
{
    const char *found = "absent";
    for (int i = 0; i < l->all.count; i++)
        if (strncmp(l->all.at[i].text, text, strlen(text)) == 0) {
            if (!l->all.at[i].rejection)
                return "valid";
            found = l->all.at[i].rejection;
        }
    return found;
}

static void the_reshape_into_heads_has_24_signatures_on_4x2(void **state)
{
    (void)state;
    listing l = reshape("64,512,2304", "64,512,12,192", "4x2");
    assert_int_equal(l.valid, 24);
    assert_int_equal(l.all.count, 25);
    assert_string_equal(verdict(&l, "(S(0), S(2)) -> (S(0), S(2))"), "valid");
    const char *reason = verdict(&l, "(S(2), S(2))");
    assert_non_null(strstr(reason, "mesh axis 1"));
    assert_non_null(strstr(reason, "hold 288"));
    assert_non_null(strstr(reason, "384 or 192"));
}

static void reshapes_follow_what_earlier_axes_left(void **state)
{
    (void)state;
    listing l = reshape("12", "6,2", "2x2");
    assert_non_null(strstr(verdict(&l, "(S(0), S(0))"),
                           "hold 3 elements, where shards of output 0 need 4 or 2"));
    l = reshape("6", "2,3", "2x3");
    assert_string_equal(verdict(&l, "(S(0), S(0)) -> (S(0), S(1))"), "valid");
    l = reshape("6,256", "1536", "4");
    assert_non_null(strstr(verdict(&l, "(S(0))"),
                           "hold 384 elements, where shards of input 0 need 512 or 256"));
    l = reshape("4,4,4", "8,8", "2");
    assert_non_null(strstr(verdict(&l, "(S(1))"), "inner part"));
}

static bool holds_the_same_elements(const sbp_shape *shapes, const sbp_layout *layouts,
                                    const sbp_mesh *mesh, bool *any_empty)
{
    for (int rank = 0; rank < sbp_mesh_devices(mesh); rank++) {
        sbp_shard in = sbp_shard_of(&shapes[0], mesh, &layouts[0], rank);
        sbp_shard out = sbp_shard_of(&shapes[1], mesh, &layouts[1], rank);
        int64_t count = sbp_shape_elements(&in.shape);
        *any_empty |= count == 0;
        if (count != sbp_shape_elements(&out.shape))
            return false;
        for (int64_t i = 0; i < count; i++)
            if (whole_index(&in, &shapes[0], i) != whole_index(&out, &shapes[1], i))
                return false;
    }
    return true;
}

/* Deals the same primes to the dimensions of two shapes. */
static void draw_shapes(sbp_shape *shapes, uint64_t seed)
{
    static const int primes[] = {2, 2, 2, 3, 3, 5};
    uint64_t draws = 0;
    for (int s = 0; s < 2; s++)
        shapes[s] = (sbp_shape){1 + (int)(sbp_random(seed, draws++) % 3), {1, 1, 1}};
    for (int p = 0; p < SBP_COUNT(primes); p++)
        for (int s = sbp_random(seed, draws++) % 4 ? 0 : 2; s < 2; s++)
            shapes[s].extent[sbp_random(seed, draws++) % (uint64_t)shapes[s].dims] *= primes[p];
}

/* The engine is sound. It is also complete, but for coincidences that need an empty shard. */
static void reshape_signatures_agree_with_looking_at_every_element(void **state)
{
    (void)state;
    static const char *const meshes[] = {"2x2", "3x2", "2x3", "4x2"};
    int valid = 0;
    for (uint64_t seed = 0; seed < 400; seed++) {
        sbp_shape shapes[2];
        draw_shapes(shapes, seed);
        sbp_mesh mesh = mesh_of(meshes[seed % 4]);
        listing l = list("reshape", shapes, 1, &shapes[1], meshes[seed % 4]);
        int in = shapes[0].dims + 1;
        int out = shapes[1].dims + 1;
        for (int n = 0; n < in * in * out * out; n++) {
            sbp_layout layouts[] = {{2, {n % in - 1, n / in % in - 1}},
                                    {2, {n / in / in % out - 1, n / in / in / out - 1}}};
            const char *text =
                sbp_print(test_arena(), "%s -> %s", sbp_layout_text(&layouts[0]).text,
                          sbp_layout_text(&layouts[1]).text);
            bool any_empty = false;
            bool truth = holds_the_same_elements(shapes, layouts, &mesh, &any_empty);
            bool listed = strcmp(verdict(&l, text), "valid") == 0;
            if (listed != truth && (listed || !any_empty))
                fail_msg("%s to %s on %s: %s is %s", sbp_shape_text(&shapes[0]).text,
                         sbp_shape_text(&shapes[1]).text, meshes[seed % 4], text,
                         verdict(&l, text));
            valid += listed;
        }
    }
    assert_true(valid > 1000);
}

static void partial_sums_pass_only_through_what_is_linear(void **state)
{
    (void)state;
    sbp_shape matrices[] = {shape_of("4,6"), shape_of("6,8")};
    listing l = list("matmul", matrices, 2, NULL, "2");
    assert_int_equal(l.valid, 6);
    assert_string_equal(verdict(&l, "(S(1)) (S(0)) -> (P)"), "valid");
    assert_string_equal(verdict(&l, "(P) (B) -> (P)"), "valid");
    assert_string_equal(verdict(&l, "(P) (P)"), "absent");

    /* A bias or a constant must not be added once for each rank. */
    sbp_shape biased[] = {shape_of("4,6"), shape_of("6")};
    l = list("add", biased, 2, NULL, "2");
    assert_string_equal(verdict(&l, "(P) (B)"), "absent");
    assert_string_equal(verdict(&l, "(P) (P) -> (P)"), "valid");
    assert_string_equal(verdict(&l, "(S(1)) (S(0)) -> (S(1))"), "valid");

    l = list("relu", matrices, 1, NULL, "2");
    assert_string_equal(verdict(&l, "(P)"), "absent");
    l = list("softmax", matrices, 1, NULL, "2");
    assert_string_equal(verdict(&l, "(S(1))"), "absent");
    l = list("row_max", matrices, 1, NULL, "2");
    assert_string_equal(verdict(&l, "(S(1)) -> (P(max))"), "valid");
}

static void an_axis_of_one_device_adds_no_signatures(void **state)
{
    (void)state;
    sbp_shape shapes[] = {shape_of("8,16,32"), shape_of("32,64")};
    assert_int_equal(list("matmul", shapes, 2, NULL, "2x2x2x2").valid, 2401);
    assert_int_equal(list("matmul", shapes, 2, NULL, "1x2x1x1x2x1x1x1").valid, 49);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_reshape_into_heads_has_24_signatures_on_4x2),
        cmocka_unit_test(reshapes_follow_what_earlier_axes_left),
        cmocka_unit_test(reshape_signatures_agree_with_looking_at_every_element),
        cmocka_unit_test(partial_sums_pass_only_through_what_is_linear),
        cmocka_unit_test(an_axis_of_one_device_adds_no_signatures),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
