/* A mixture of experts, but for its products: the router, and the rows' way there and back. */
#include "libsbp/ops/attributes.h"
#include "runtime/kernels/kernels.h"

static sbp_router_work router_of(const sbp_call *call, sbp_router_pass pass)
{
    const sbp_rows logits = sbp_call_rows(call, 0);
    return (sbp_router_work){.pass = pass,
                             .logits = SBP_DATA(0),
                             .tokens = logits.rows,
                             .experts = (int)logits.columns,
                             .top_k = (int)call->attr[SBP_ROUTE_TOP_K],
                             .groups = 1,
                             .top_groups = 1};
}

static sbp_router_work route_work(const sbp_call *call, sbp_router_pass pass)
{
    const double *attr = call->attr;
    sbp_router_work work = router_of(call, pass);
    work.groups = (int)attr[SBP_ROUTE_GROUPS];
    work.top_groups = (int)attr[SBP_ROUTE_TOP_GROUPS];
    work.by_sigmoid = attr[SBP_ROUTE_SCORING] == SBP_BY_SIGMOID;
    work.normalizes = attr[SBP_ROUTE_NORMALIZE] != 0;
    work.scale = (float)attr[SBP_ROUTE_SCALE];
    if (pass != SBP_ROUTER_CHOOSE) {
        work.choices = call->packing->choice;
        work.rows = call->packing->row;
    }
    return work;
}

void sbp_kernel_choose(int32_t *staged_choices, const sbp_device *dev, const sbp_call *call)
{
    sbp_router_work work = route_work(call, SBP_ROUTER_CHOOSE);
    work.bias = call->inputs > 1 ? SBP_DATA(1) : NULL;
    work.choices = staged_choices;
    dev->router(dev, &work);
}

static void route(const sbp_device *dev, const sbp_call *call)
{
    sbp_router_work work = route_work(call, SBP_ROUTER_GATES);
    work.out = SBP_DATA(call->inputs);
    dev->router(dev, &work);
}

static void route_backward(const sbp_device *dev, const sbp_call *call)
{
    sbp_router_work work = route_work(call, SBP_ROUTER_GATES_BACKWARD);
    work.in = SBP_GRADIENT(call->inputs);
    work.out = SBP_GRADIENT(0);
    dev->router(dev, &work);
}

static bool has_few_groups(const sbp_rule *rule, const double *attr)
{
    (void)rule;
    return attr[SBP_ROUTE_GROUPS] <= SBP_MOST_EXPERT_GROUPS;
}

/* Between a row for each token and one for each choice, weighed by the gates if there are any. */
static void move(const sbp_device *dev, const sbp_call *call, void *to, const void *from,
                 bool to_experts)
{
    const sbp_packing *p = call->packing;
    int64_t width = sbp_call_rows(call, 0).columns;
    if (to)
        dev->move_rows(dev, &(sbp_row_move){.to = to,
                                            .from = from,
                                            .to_stride = width,
                                            .from_stride = width,
                                            .width = width,
                                            .rows = to_experts ? p->rows : p->tokens,
                                            .terms = to_experts ? 1 : p->top_k,
                                            .sources = to_experts ? p->token : p->row,
                                            .weights = SBP_DATA(1),
                                            .weighs_targets = to_experts});
}

static void differentiate_gates(const sbp_device *dev, const sbp_call *call, const void *of_experts,
                                const void *of_tokens)
{
    const sbp_rows rows = {.rows = call->packing->rows, .columns = sbp_call_rows(call, 0).columns};
    if (SBP_GRADIENT(1))
        dev->row_products(dev, SBP_GRADIENT(1), of_experts, of_tokens, call->packing->token, rows);
}

static void dispatch(const sbp_device *dev, const sbp_call *call)
{
    move(dev, call, SBP_DATA(2), SBP_DATA(0), true);
}

static void dispatch_backward(const sbp_device *dev, const sbp_call *call)
{
    move(dev, call, SBP_GRADIENT(0), SBP_GRADIENT(2), false);
    differentiate_gates(dev, call, SBP_GRADIENT(2), SBP_DATA(0));
}

static void combine(const sbp_device *dev, const sbp_call *call)
{
    move(dev, call, SBP_DATA(2), SBP_DATA(0), false);
}

static void combine_backward(const sbp_device *dev, const sbp_call *call)
{
    move(dev, call, SBP_GRADIENT(0), SBP_GRADIENT(2), true);
    differentiate_gates(dev, call, SBP_DATA(0), SBP_GRADIENT(2));
}

/* Rows, and a bias (experts, columns). */
static void add_biases(const sbp_device *dev, const sbp_call *call, bool is_backward)
{
    const int64_t *first = call->packing->first_row;
    int64_t n = sbp_call_rows(call, 0).columns;
    for (int64_t e = 0; e < call->packing->experts; e++) {
        const sbp_folding shape = {.outer = first[e + 1] - first[e], .middle = n, .inner = 1};
        if (is_backward)
            dev->fold(dev, sbp_gradient_after(sbp_call_gradient(call, 1), dev, e * n),
                      sbp_elements_after(SBP_GRADIENT(2), dev->dtype, first[e] * n), NULL, shape);
        else
            dev->broadcast(dev, sbp_elements_after(SBP_DATA(2), dev->dtype, first[e] * n),
                           sbp_elements_after(SBP_DATA(0), dev->dtype, first[e] * n),
                           sbp_elements_after(SBP_DATA(1), dev->dtype, e * n), false, shape);
    }
}

static void add(const sbp_device *dev, const sbp_call *call)
{
    add_biases(dev, call, false);
}

static void add_backward(const sbp_device *dev, const sbp_call *call)
{
    add_biases(dev, call, true);
}

static bool is_bias_of_experts(const sbp_rule *rule, const double *attr)
{
    (void)attr;
    const sbp_shape *rows = &rule->shape[0];
    const sbp_shape bias = {2, {rows->extent[rows->dims - 2], rows->extent[rows->dims - 1]}};
    return rows->dims > 2 && sbp_shape_equal(&rule->shape[1], &bias);
}

static sbp_router_work load_work(const sbp_call *call, sbp_router_pass pass)
{
    sbp_router_work work = router_of(call, pass);
    work.segments = SBP_DATA(1);
    work.positions = call->operand[0].shard.shape.extent[1];
    return work;
}

static void routing_load(const sbp_device *dev, const sbp_call *call)
{
    const sbp_device *wide = dev->of_type[SBP_FP32];
    sbp_router_work work = load_work(call, SBP_ROUTER_LOAD);
    const sbp_folding sample = {.outer = work.positions, .middle = 2L * work.experts, .inner = 1};
    work.out = call->scratch;
    dev->router(dev, &work);
    for (int64_t s = 0; s < call->operand[0].shard.shape.extent[0]; s++)
        wide->fold(wide, (sbp_gradient){.data = (float *)SBP_DATA(2) + s * sample.middle},
                   (const float *)call->scratch + s * sample.outer * sample.middle, NULL, sample);
}

static void routing_load_backward(const sbp_device *dev, const sbp_call *call)
{
    sbp_router_work work = load_work(call, SBP_ROUTER_LOAD_BACKWARD);
    work.in = SBP_GRADIENT(2);
    work.out = SBP_GRADIENT(0);
    dev->router(dev, &work);
}

/* An evaluation gives the model's own loss, without this one. */
static void balance(const sbp_device *dev, const sbp_call *call, sbp_router_pass pass, void *out)
{
    sbp_router_work work = router_of(call, pass);
    work.tokens = 1;
    work.scale = call->is_evaluating ? 0 : (float)call->attr[1];
    work.in = SBP_GRADIENT(1);
    work.out = out;
    dev->router(dev, &work);
}

static void balance_loss(const sbp_device *dev, const sbp_call *call)
{
    balance(dev, call, SBP_ROUTER_BALANCE, SBP_DATA(1));
}

static void balance_loss_backward(const sbp_device *dev, const sbp_call *call)
{
    balance(dev, call, SBP_ROUTER_BALANCE_BACKWARD, SBP_GRADIENT(0));
}

const sbp_kernel sbp_expert_kernels[] = {
    {SBP_KERNEL(route), .takes = has_few_groups},
    {SBP_KERNEL(dispatch), .sparse = 2},
    {SBP_KERNEL(combine), .sparse = 3},
    {SBP_KERNEL(add), .sparse = 1, .takes = is_bias_of_experts},
    {SBP_KERNEL(routing_load)},
    {SBP_KERNEL(balance_loss)},
    {0},
};
