/* Checks and completes the facts of a model of one stack. */
#include <inttypes.h>

#include "driver/model/model.h"

/* Names the numbers of heads that share the key-value heads equally, and leave rotary embeddings an
 * even depth. */
static sbp_status refuse_heads(const sbp_model_facts *m, const sbp_config *config, sbp_error *err)
{
    enum { MOST_OFFERED = 16, MOST_HEADS = 1 << 20 };
    const char *key = config->family->architecture->heads_key;
    const sbp_assignment *given = config->given.at[sbp_key_find(key) - sbp_keys];
    int64_t step = sbp_max(1, m->key_value_heads);
    int64_t least_depth = config->family->architecture->has_rope ? 2 : 1;
    int64_t offered[MOST_OFFERED];
    int count = 0;
    for (int64_t heads = step; heads <= sbp_min(m->width, MOST_HEADS) && count < MOST_OFFERED;
         heads += step)
        if (m->width % (heads * least_depth) == 0)
            offered[count++] = heads;
    sbp_text fix = sbp_text_of("%s%s", count ? key : "model.head_dim", count ? " to " : "");
    for (int i = 0; i < count; i++) {
        sbp_text_add_option(&fix, i, count, "");
        sbp_text_add(&fix, "%" PRId64, offered[i]);
    }
    return SBP_BAD_INPUT(err,
                         "%s: a width of %" PRId64 " does not make %" PRId64 " equal heads; set %s",
                         given ? given->where : config->name, m->width, m->heads, fix.text);
}

static sbp_status settle_heads(sbp_model_facts *m, const sbp_config *config, sbp_error *err)
{
    const char *shared =
        config->given.num_kv_heads ? "model.num_kv_heads" : "model.num_key_value_heads";
    if (!m->head_depth && m->width % m->heads)
        return refuse_heads(m, config, err);
    if (!m->head_depth)
        m->head_depth = m->width / m->heads;
    if (!m->value_depth)
        m->value_depth = m->head_depth;
    if (!m->key_value_heads || m->latent.key_rank) /* which gives each head its own keys */
        m->key_value_heads = m->heads;
    if (m->heads % m->key_value_heads)
        return SBP_BAD_INPUT(err,
                             "%s: %" PRId64 " heads cannot share %" PRId64
                             " key-value heads equally; set %s to %s",
                             SBP_WHERE(config, num_key_value_heads), m->heads, m->key_value_heads,
                             shared, sbp_divisors_text(m->heads, 1).text);
    if (m->linear.key_heads && m->linear.value_heads % m->linear.key_heads)
        return SBP_BAD_INPUT(err,
                             "%s: %" PRId64 " value heads cannot share %" PRId64
                             " key heads equally; set model.linear_num_key_heads to %s",
                             SBP_WHERE(config, linear_num_key_heads), m->linear.value_heads,
                             m->linear.key_heads, sbp_divisors_text(m->linear.value_heads, 1).text);
    return SBP_OK;
}

static sbp_status check_routing(const sbp_expert_facts *e, const sbp_config *config, sbp_error *err)
{
    if (!e->top_k)
        return SBP_BAD_INPUT(err,
                             "%s: this model_type has no default for the experts that a token "
                             "gets; set model.num_experts_per_tok",
                             config->name);
    if (e->count % e->groups || e->top_groups > e->groups)
        return SBP_BAD_INPUT(err,
                             "%s: %" PRId64 " experts do not make %" PRId64
                             " equal groups, of which a token gets %" PRId64
                             "; set model.n_group to %s, and model.topk_group to at most that",
                             SBP_WHERE(config, n_group), e->count, e->groups, e->top_groups,
                             sbp_divisors_text(e->count, 1).text);
    int64_t open = e->count / e->groups * e->top_groups;
    if (e->top_k > open)
        return SBP_BAD_INPUT(err,
                             "%s: a token cannot get %" PRId64 " of %" PRId64
                             " experts%s; lower model.num_experts_per_tok",
                             SBP_WHERE(config, num_experts_per_tok), e->top_k, open,
                             open < e->count ? " in its chosen groups" : "");
    return SBP_OK;
}

static sbp_status settle_experts(sbp_model_facts *m, const sbp_config *config, sbp_error *err)
{
    sbp_expert_facts *e = &m->experts;
    if (!e->width && e->count)
        e->width = m->feed_forward;
    if (e->dense_width)
        m->feed_forward = e->dense_width;
    if (!e->count)
        return SBP_OK;
    if (e->shared_count)
        e->shared_width = e->shared_count * e->width;
    if (!e->groups || (SBP_READS(config, topk_method) && !config->settings.topk_method))
        e->groups = e->top_groups = 1;
    e->top_groups = sbp_max(1, e->top_groups);
    e->period = sbp_max(1, e->period);
    if (e->scale == 0)
        e->scale = 1;
    e->imbalance = config->settings.expert_imbalance;
    e->balance_factor = config->settings.router_aux_loss_coef;
    return check_routing(e, config, err);
}

/* transformers builds these two Falcons, and fails in their first forward pass. */
static sbp_status check_falcon(const sbp_config *config, sbp_error *err)
{
    const sbp_settings *s = &config->settings;
    bool is_serial = config->given.parallel_attn && !s->parallel_attn;
    if (s->new_decoder_architecture && is_serial)
        return SBP_BAD_INPUT(err,
                             "%s: Falcon's new_decoder_architecture has attention beside the "
                             "feed-forward block; set model.parallel_attn to true",
                             SBP_WHERE(config, parallel_attn));
    if (!s->new_decoder_architecture && !is_serial && s->num_ln_in_parallel_attn == 2)
        return SBP_BAD_INPUT(err,
                             "%s: only Falcon's new_decoder_architecture has two norms side by "
                             "side; set that, or set model.num_ln_in_parallel_attn to null",
                             SBP_WHERE(config, num_ln_in_parallel_attn));
    return SBP_OK;
}

static const sbp_assignment *find_unusual_key(const sbp_model_facts *m, const sbp_config *config)
{
    if (m->is_decoder)
        return config->given.is_decoder;
    if (m->is_bidirectional && config->family->architecture->is_decoder_only)
        return config->given.is_causal;
    if (m->is_unscaled)
        return config->given.scale_attn_weights;
    return m->is_scaled_by_layer ? config->given.scale_attn_by_inverse_layer_idx : NULL;
}

sbp_status sbp_resolve_transformer(sbp_model *model, sbp_arena *arena, const sbp_config *config,
                                   sbp_error *err)
{
    enum { MOST_BLOCKS = 4096 };
    sbp_model_facts *m = &model->facts;
    *m = sbp_read_facts(config);
    const sbp_assignment *unusual_key = find_unusual_key(m, config);
    if (unusual_key) {
        model->unusual_key = sbp_print(arena, "%s: %s", unusual_key->key->name, unusual_key->text);
        model->unusual_where = sbp_print(arena, "%s", unusual_key->where);
    }
    if (m->groups > m->layers || m->layers * m->group_layers > MOST_BLOCKS)
        return SBP_BAD_INPUT(err,
                             "%s: num_hidden_groups must be at most num_hidden_layers, and "
                             "num_hidden_layers times inner_group_num at most %d",
                             SBP_WHERE(config, num_hidden_groups), MOST_BLOCKS);
    SBP_TRY(check_falcon(config, err));
    SBP_TRY(settle_heads(m, config, err));
    SBP_TRY(settle_experts(m, config, err));
    return sbp_resolve_layers(m, arena, config, err);
}
