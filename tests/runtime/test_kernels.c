/* Every kernel against its op's reference function, on every shard of every signature. */
#include <math.h>

#include "runtime/executor/kernels.h"
#include "tests/support/proof.h"

static int checked;

/* What a kernel must overwrite starts as NaN. */
static void *narrow(const double *values, int64_t count, bool is_index, bool is_result,
                    sbp_arena *arena)
{
    if (!values)
        return NULL;
    void *out = SBP_NEW(arena, float, count);
    for (int64_t i = 0; i < count; i++) {
        if (is_index)
            ((int32_t *)out)[i] = (int32_t)values[i];
        else
            ((float *)out)[i] = is_result ? NAN : (float)values[i];
    }
    return out;
}

static void compare(const proof *p, const sbp_signature *signature, const sbp_call *call,
                    const sbp_call *reference, int o)
{
    bool input = o < call->inputs;
    const float *got = input ? call->operand[o].gradient : call->operand[o].data;
    const double *expected = input ? reference->operand[o].gradient : reference->operand[o].data;
    for (int64_t i = 0; got && i < sbp_view_elements(&call->operand[o]); i++, checked++)
        assert_close(p, signature, input ? "kernel's gradient" : "kernel's value", o, got[i],
                     expected[i], 2e-5);
}

static void check_rank(const proof *p, const sbp_signature *signature, const sbp_kernel *kernel,
                       int rank, sbp_arena *arena)
{
    sbp_call reference = run_on_shard(p, signature, rank, arena);
    sbp_call call = reference;
    sbp_shape local[SBP_MAX_OPERANDS];
    for (int o = 0; o < p->rule.operands; o++) {
        sbp_view *view = &call.operand[o];
        bool input = o < call.inputs;
        view->data = narrow(view->data, sbp_view_elements(view),
                            input && sbp_has(p->def->index_inputs, o), !input, arena);
        view->gradient = narrow(view->gradient, sbp_view_elements(view), false, input, arena);
        local[o] = view->shard.shape;
    }
    if (p->def->scratch_floats)
        call.scratch = SBP_NEW(arena, float, p->def->scratch_floats(local));
    sbp_kernel_run(kernel, false, &sbp_cpu, &call);
    for (int o = call.inputs; o < p->rule.operands; o++)
        compare(p, signature, &call, &reference, o);
    if (!sbp_kernel_has_backward(kernel))
        return;
    /* Backward gets only what the definition says that it saves. */
    for (int o = 0; o < p->rule.operands; o++)
        if (!(o < call.inputs ? sbp_has(p->def->saved_inputs, o)
                              : sbp_has(p->def->saved_outputs, o - call.inputs)))
            call.operand[o].data = NULL;
    sbp_kernel_run(kernel, true, &sbp_cpu, &call);
    for (int i = 0; i < call.inputs; i++)
        compare(p, signature, &call, &reference, i);
}

static void check_signature(const proof *p, const sbp_signature *signature)
{
    const sbp_kernel *kernel = sbp_kernel_find(p->def, &p->rule, p->attrs.slot);
    sbp_arena *arena = sbp_arena_child(p->arena);
    for (int rank = 0; kernel && rank < sbp_mesh_devices(&p->mesh); rank++)
        check_rank(p, signature, kernel, rank, arena);
    sbp_arena_free(arena);
}

static void kernels_match_the_reference_on_every_shard(void **state)
{
    (void)state;
    for (int c = 0; op_case_at(c); c++)
        for_each_signature(op_case_at(c), check_signature);
    assert_true(checked > 100000);
}

static void activations_stay_finite_far_from_zero(void **state)
{
    (void)state;
    const float x[] = {-1e4F, -100, 100, 1e4F};
    const float ones[] = {1, 1, 1, 1};
    for (sbp_activation f = SBP_RELU; f <= SBP_SILU; f++) {
        float y[4];
        float slope[4];
        sbp_chain chain = {.elements = 4};
        sbp_chain_add(&chain, (sbp_link){.kind = SBP_LINK_ACTIVATE, .activation = f}, y, x, NULL);
        sbp_chain_add(&chain, (sbp_link){.kind = SBP_LINK_ACTIVATE_BACKWARD, .activation = f},
                      slope, x, ones);
        sbp_cpu.chain(&sbp_cpu, &chain);
        for (int i = 0; i < 4; i++) {
            assert_true(fabsf(y[i] - fmaxf(x[i], 0)) < 1e-6F);
            assert_true(fabsf(slope[i] - (x[i] > 0 ? 1.0F : 0.0F)) < 1e-6F);
        }
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(kernels_match_the_reference_on_every_shard),
        cmocka_unit_test(activations_stay_finite_far_from_zero),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
