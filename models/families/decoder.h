/* The one builder of current transformers: decoders, and ModernBERT. A model's facts say what it
 * has, its layers' specs which layers have it, and these names what transformers calls it. */
#ifndef SBP_MODELS_FAMILIES_DECODER_H
#define SBP_MODELS_FAMILIES_DECODER_H

#include "models/families/transformer.h"

/* A module that the model lacks is NULL. */
struct sbp_decoder_names {
    const char *embedding, *embedding_norm, *positions, *project_in, *project_out;
    const char *layers, *final_norm, *transform, *head;
    /* In a layer. Each pair is for attention, and for the feed-forward block. */
    const char *sublayer[2], *norm[2], *output_norm[2];
    const char *qkv, *output;     /* without the first, q_proj, k_proj and v_proj */
    const char *gate, *up, *down; /* a gated block without the first has both in the second */
    const char *router, *shared_experts, *shared_gate;
    const char *const *expert_targets; /* the experts' gate, up and down, if PEFT adapts them */
    /* Where a file differs from the model in memory. With `expert_targets`, it has those modules
     * for each expert. */
    const char *stored_head, *stored_experts; /* for `head`, and for sublayer[1] */
    bool stores_queries_first;                /* in `qkv` */
};

extern const sbp_decoder_names sbp_llama_names, sbp_gemma_names, sbp_olmo_names, sbp_phi_names,
    sbp_nemotron_names, sbp_mixtral_names, sbp_qwen_moe_names, sbp_qwen3_5_names,
    sbp_deepseek_names, sbp_gpt_oss_names, sbp_llama4_names, sbp_neox_names, sbp_falcon_names,
    sbp_falcon_two_norm_names, sbp_bloom_names, sbp_opt_names, sbp_modernbert_names;

/* sublayers.c */
int sbp_decoder_norm(const sbp_stack *s, const char *module, int x, sbp_dim width);
int sbp_decoder_feed_forward(const sbp_stack *s, const char *module, int x, int64_t units);

/* mixers.c: attention of any kind, in the layer that is being built. */
int sbp_decoder_mix(const sbp_stack *s, const char *layer, int x);

/* experts.c. `*load` is the routers' load in the layers so far, or -1; it gets this one's too. */
int sbp_decoder_experts(const sbp_stack *s, const char *module, int x, int *load);
int sbp_decoder_add_balance_loss(const sbp_stack *s, int loss, int load);

#endif
