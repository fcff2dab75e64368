/* What transformers calls the modules of each kind of model. */
#include "models/families/decoder.h"

/* clang-format off */
#define TRUNK .embedding = "model.embed_tokens", .layers = "model.layers", \
    .final_norm = "model.norm", .head = "lm_head", .output = "o_proj", .down = "down_proj"
#define SUBLAYERS .sublayer = {"self_attn", "mlp"}
#define NORMS .norm = {"input_layernorm", "post_attention_layernorm"}
#define OUTPUT_NORMS .output_norm = {"post_attention_layernorm", "post_feedforward_layernorm"}
#define GATED .gate = "gate_proj", .up = "up_proj"
#define LLAMA TRUNK, SUBLAYERS, NORMS, GATED
#define QWEN_MOE LLAMA, .router = "gate", .shared_experts = "shared_expert", \
    .shared_gate = "shared_expert_gate"
#define MEGATRON .head = "lm_head", .qkv = "query_key_value", .output = "dense", \
    .up = "dense_h_to_4h", .down = "dense_4h_to_h"
#define BLOOM MEGATRON, .embedding = "transformer.word_embeddings", .layers = "transformer.h", \
    .final_norm = "transformer.ln_f", .sublayer = {"self_attention", "mlp"}

static const char *const projections[] = {"gate_proj", "up_proj", "down_proj"};
static const char *const numbered[] = {"w1", "w3", "w2"};

const sbp_decoder_names sbp_llama_names = {LLAMA};
const sbp_decoder_names sbp_gemma_names = {TRUNK, SUBLAYERS, GATED, OUTPUT_NORMS,
    .norm = {"input_layernorm", "pre_feedforward_layernorm"}};
const sbp_decoder_names sbp_olmo_names = {TRUNK, SUBLAYERS, GATED, OUTPUT_NORMS};
const sbp_decoder_names sbp_phi_names = {TRUNK, SUBLAYERS, NORMS, .qkv = "qkv_proj",
    .up = "gate_up_proj", .stores_queries_first = true};
const sbp_decoder_names sbp_nemotron_names = {TRUNK, SUBLAYERS, NORMS, .up = "up_proj"};
const sbp_decoder_names sbp_mixtral_names = {LLAMA, .router = "gate", .expert_targets = numbered,
    .stored_experts = "block_sparse_moe"};
const sbp_decoder_names sbp_qwen_moe_names = {QWEN_MOE, .expert_targets = projections};
const sbp_decoder_names sbp_qwen3_5_names = {QWEN_MOE};
const sbp_decoder_names sbp_deepseek_names = {LLAMA, .router = "gate",
    .shared_experts = "shared_experts", .expert_targets = projections};
const sbp_decoder_names sbp_gpt_oss_names = {LLAMA, .router = "router"};
const sbp_decoder_names sbp_llama4_names = {TRUNK, NORMS, GATED,
    .sublayer = {"self_attn", "feed_forward"}, .router = "router",
    .shared_experts = "shared_expert"};
const sbp_decoder_names sbp_neox_names = {MEGATRON, NORMS, .embedding = "gpt_neox.embed_in",
    .layers = "gpt_neox.layers", .final_norm = "gpt_neox.final_layer_norm",
    .sublayer = {"attention", "mlp"}, .stored_head = "embed_out"};
const sbp_decoder_names sbp_falcon_names = {BLOOM, NORMS};
const sbp_decoder_names sbp_falcon_two_norm_names = {BLOOM, .norm = {"ln_attn", "ln_mlp"}};
const sbp_decoder_names sbp_bloom_names = {BLOOM, NORMS,
    .embedding_norm = "transformer.word_embeddings_layernorm"};
const sbp_decoder_names sbp_opt_names = {.embedding = "model.decoder.embed_tokens",
    .positions = "model.decoder.embed_positions", .project_in = "model.decoder.project_in",
    .project_out = "model.decoder.project_out", .layers = "model.decoder.layers",
    .final_norm = "model.decoder.final_layer_norm", .head = "lm_head", .sublayer = {"self_attn"},
    .norm = {"self_attn_layer_norm", "final_layer_norm"}, .output = "out_proj", .up = "fc1",
    .down = "fc2"};
const sbp_decoder_names sbp_modernbert_names = {.embedding = "model.embeddings.tok_embeddings",
    .embedding_norm = "model.embeddings.norm", .layers = "model.layers",
    .final_norm = "model.final_norm", .transform = "head", .head = "decoder",
    .sublayer = {"attn", "mlp"}, .norm = {"attn_norm", "mlp_norm"}, .qkv = "Wqkv", .output = "Wo",
    .up = "Wi", .down = "Wo"};
