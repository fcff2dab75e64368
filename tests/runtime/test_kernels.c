/* Every kernel against its op's reference function, on every shard of every signature. */
#include <math.h>

#include "device/cpu/cpu.h"
#include "libsbp/base/random.h"
#include "runtime/kernels/kernels.h"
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

/* Of the operands that have the experts' dimension of a sparse input, or that a router makes. */
static int expert_dim(const proof *p, int operand)
{
    const sbp_rule *rule = &p->rule;
    if (p->def->sparsity)
        return operand < rule->inputs ? -1 : rule->shape[operand].dims - 1;
    if (operand < rule->inputs ? !sbp_has(p->spec->routed, operand)
                               : !p->spec->routed || rule->shape[operand].dims < 4)
        return -1;
    return 2; /* as all such cases have it */
}

/* The one expert of each token is that of the first sparse input's rows that are not zeros. */
static void read_choices(sbp_choices *choices, const proof *p)
{
    const sbp_view *view = &p->whole.operand[__builtin_ctz(p->spec->routed)];
    int64_t experts = view->shard.shape.extent[2];
    int64_t width = sbp_view_elements(view) / sbp_shape_elements(&choices->tokens.shape) / experts;
    for (int64_t i = 0; i < sbp_view_elements(view); i++)
        if (((const double *)view->data)[i] != 0)
            choices->expert[i / width / experts] = (int32_t)(i / width % experts);
}

static const sbp_packing *pack(const proof *p, const sbp_call *call, sbp_arena *arena)
{
    int first = __builtin_ctz(call->sparse);
    const sbp_shard box = sbp_packing_box(&call->operand[first].shard, expert_dim(p, first));
    const sbp_shard all = sbp_packing_box(&call->operand[first].whole, expert_dim(p, first));
    sbp_choices choices = {.tokens = sbp_box_tokens(p->def->sparsity ? &box : &all),
                           .top_k = p->def->sparsity ? (int64_t)call->attr[0] : 1};
    int64_t count = sbp_shape_elements(&choices.tokens.shape) * choices.top_k;
    sbp_packing *packing = SBP_NEW(arena, sbp_packing, 1);
    choices.expert = SBP_NEW(arena, int32_t, count);
    if (p->def->sparsity)
        sbp_kernel_choose(choices.expert, &sbp_cpu, call);
    else
        read_choices(&choices, p);
    *packing = sbp_packing_of(&box, choices.top_k);
    packing->first_row = SBP_NEW(arena, int64_t, packing->experts + 1);
    packing->token = SBP_NEW(arena, int32_t, count);
    packing->row = SBP_NEW(arena, int32_t, count);
    packing->choice = SBP_NEW(arena, int32_t, count);
    sbp_packing_count(packing, &choices);
    sbp_packing_fill(packing, &choices);
    return packing;
}

/* Where an element of a kernel's operand lies in the reference's. */
static int64_t dense_index(const sbp_call *call, int operand, int64_t index)
{
    if (!sbp_has(call->sparse, operand))
        return index;
    const sbp_packing *packing = call->packing;
    int64_t width = sbp_call_rows(call, operand).columns;
    int64_t expert = 0;
    while (packing->first_row[expert + 1] <= index / width)
        expert++;
    return (packing->token[index / width] * packing->experts + expert) * width + index % width;
}

/* Only the chosen rows of a router's gates pass a gradient on. */
static void pack_operands(sbp_call *call, const sbp_call *reference, int operands)
{
    for (int o = 0; o < operands; o++) {
        const sbp_view *dense = &reference->operand[o];
        bool is_input = o < call->inputs;
        float *to = is_input ? call->operand[o].data : call->operand[o].gradient;
        const double *from = is_input ? dense->data : dense->gradient;
        for (int64_t i = 0; to && sbp_has(call->sparse, o) && i < sbp_call_elements(call, o); i++)
            to[i] = (float)from[dense_index(call, o, i)];
    }
}

static void compare(const proof *p, const sbp_signature *signature, const sbp_call *call,
                    const sbp_call *reference, int o)
{
    bool input = o < call->inputs;
    const float *got = input ? call->operand[o].gradient : call->operand[o].data;
    const double *expected = input ? reference->operand[o].gradient : reference->operand[o].data;
    for (int64_t i = 0; got && i < sbp_call_elements(call, o); i++, checked++)
        assert_close(p, signature, input ? "kernel's gradient" : "kernel's value", o, got[i],
                     expected[dense_index(call, o, i)], 2e-5);
}

static sbp_call narrow_call(const proof *p, const sbp_call *reference, sbp_arena *arena)
{
    const sbp_rule *rule = &p->rule;
    sbp_call call = *reference;
    sbp_shape local[SBP_MAX_OPERANDS];
    call.def = p->def;
    call.rule = rule;
    for (int o = 0; o < rule->operands; o++) {
        sbp_view *view = &call.operand[o];
        bool input = o < call.inputs;
        bool is_passed =
            input && p->def->passes_gradient &&
            sbp_shape_elements(&rule->shape[o]) == sbp_shape_elements(&rule->shape[call.inputs]);
        view->data = narrow(view->data, sbp_view_elements(view),
                            input && sbp_has(p->def->index_inputs, o), !input, arena);
        view->gradient =
            narrow(is_passed ? NULL : view->gradient, sbp_view_elements(view), false, input, arena);
        if (!input && sbp_has(p->def->mask_outputs, o - call.inputs))
            view->data = NULL;
        call.sparse |= (unsigned)(expert_dim(p, o) >= 0) << o;
        local[o] = view->shard.shape;
    }
    if (p->def->scratch_floats)
        call.scratch = SBP_NEW(arena, float, p->def->scratch_floats(local, call.attr));
    if (call.sparse) {
        call.packing = pack(p, &call, arena);
        pack_operands(&call, reference, rule->operands);
    }
    return call;
}

static void check_rank(const proof *p, const sbp_signature *signature, const sbp_kernel *kernel,
                       int rank, sbp_arena *arena)
{
    const sbp_call reference = run_on_shard(p, signature, rank, arena);
    sbp_call call = narrow_call(p, &reference, arena);
    sbp_kernel_run(kernel, false, &sbp_cpu, &call);
    for (int o = call.inputs; o < p->rule.operands; o++)
        compare(p, signature, &call, &reference, o);
    if (!sbp_kernel_has_backward(kernel, p->def))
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
    unsigned sparse = p->spec->routed & ((1U << p->rule.inputs) - 1);
    const sbp_kernel *kernel = sbp_kernel_find(p->def, &p->rule, p->attrs.slot, sparse);
    for (int o = 0; o < p->rule.operands; o++) { /* the proof's terms of a sum are never sparse */
        int state = o < p->rule.inputs ? SBP_PARTIAL : SBP_BROADCAST;
        if (sbp_has(p->spec->routed, o) && sbp_layout_axes(&signature->layout[o], state) &&
            sbp_mesh_devices(&p->mesh) > 1)
            return;
    }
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

static float entry(const sbp_gemm_operand *x, int64_t row, int64_t column)
{
    return ((const float *)
                x->data)[x->transposed ? column * x->stride + row : row * x->stride + column];
}

/* Of small integers, so that every sum is exact. */
static sbp_gemm_operand drawn_matrix(sbp_arena *arena, uint64_t key, int64_t rows, int64_t columns,
                                     bool transposed)
{
    int64_t stride = (transposed ? rows : columns) + 3;
    int64_t count = stride * (transposed ? columns : rows);
    float *values = SBP_NEW(arena, float, count);
    for (int64_t i = 0; i < count; i++)
        values[i] = (float)(sbp_random(key, (uint64_t)i) % 7) - 3;
    return (sbp_gemm_operand){.data = values, .stride = stride, .transposed = transposed};
}

static void products_are_exact_in_every_set_of_instructions(void **state)
{
    (void)state;
    static const int64_t sizes[][3] = {{1, 1, 1},      {5, 17, 0},    {7, 33, 12},
                                       {101, 70, 261}, {13, 300, 20}, {200, 9, 515}};
    for (int run = 0; run < 8 * SBP_COUNT(sizes) * sbp_cpu_instruction_sets(); run++) {
        sbp_arena *arena = sbp_arena_child(test_arena());
        const int64_t *size = sizes[run / 8 % SBP_COUNT(sizes)];
        const sbp_gemm_operand before = drawn_matrix(arena, 0, size[0], size[1], false);
        const sbp_gemm g = {.c = drawn_matrix(arena, 0, size[0], size[1], false),
                            .a = drawn_matrix(arena, 1, size[0], size[2], run & 1),
                            .b = drawn_matrix(arena, 2, size[2], size[1], run & 2),
                            .m = size[0],
                            .n = size[1],
                            .k = size[2],
                            .scale = 0.5F,
                            .adds = run & 4};
        sbp_cpu_gemm_in(run / 8 / SBP_COUNT(sizes), &g);
        for (int64_t i = 0; i < g.m; i++)
            for (int64_t j = 0; j < g.c.stride; j++) {
                float expected = g.adds || j >= g.n ? entry(&before, i, j) : 0;
                for (int64_t k = 0; k < g.k && j < g.n; k++)
                    expected += g.scale * entry(&g.a, i, k) * entry(&g.b, k, j);
                assert_true(entry(&g.c, i, j) == expected);
            }
        sbp_arena_free(arena);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(kernels_match_the_reference_on_every_shard),
        cmocka_unit_test(products_are_exact_in_every_set_of_instructions),
        cmocka_unit_test(activations_stay_finite_far_from_zero),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
