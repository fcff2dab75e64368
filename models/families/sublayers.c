/* The norm and the feed-forward block, which a decoder's trunk, mixers and experts all use. */
#include "models/families/decoder.h"

int sbp_decoder_norm(const sbp_stack *s, const char *module, int x, sbp_dim width)
{
    const sbp_model_facts *m = s->model;
    sbp_op_spec spec = {.type = m->centers_norms ? "layer_norm" : "rms_norm",
                        .name = module,
                        SBP_FROM(x),
                        .attr = {{"epsilon", m->epsilon}, {"offset", m->gain_offset}}};
    if (!m->has_bare_norms)
        spec.input[spec.inputs++] = sbp_stack_weight(s, module, width, (sbp_dim){0});
    if (!m->has_bare_norms && m->norm_bias)
        spec.input[spec.inputs++] = sbp_stack_bias(s, module, width);
    return sbp_build_op(&s->b, spec);
}

/* A gate and its unit that one product makes lie side by side, so that a range of its rows is a
 * range of units. Hugging Face stores all the gates first. */
int sbp_decoder_feed_forward(const sbp_stack *s, const char *module, int x, int64_t units)
{
    const sbp_builder *b = &s->b;
    const sbp_model_facts *m = s->model;
    const sbp_dim wide = {units, SBP_ROLE_FEED_FORWARD};
    const char *up = sbp_build_name(b, module, m->names->up);
    const char *act = sbp_build_name(b, module, "act_fn");
    bool has_bias = m->feed_forward_bias;
    if (m->names->gate) {
        int gate = sbp_stack_linear(s, sbp_build_name(b, module, m->names->gate), x, wide, s->width,
                                    has_bias);
        x = sbp_stack_linear(s, up, x, wide, s->width, has_bias);
        gate = sbp_build_unary(b, m->activation, act, gate);
        x = sbp_build_binary(b, "mul", sbp_build_name(b, module, "gate"), gate, x);
    } else if (m->gated) {
        x = sbp_stack_linear(s, up, x, (sbp_dim){2 * units, wide.role}, s->width, has_bias);
        x = SBP_BUILD(b, "glu", act, SBP_FROM(x),
                      .attr = {{"function", sbp_glu_function(m->activation)}});
    } else {
        x = sbp_stack_linear(s, up, x, wide, s->width, has_bias);
        x = sbp_build_unary(b, m->activation, act, x);
    }
    x = sbp_build_dropout(b, sbp_build_name(b, act, "dropout"), x, m->inner_dropout);
    return sbp_stack_linear(s, sbp_build_name(b, module, m->names->down), x, s->width, wide,
                            has_bias);
}
