/* The keys of the config's `model` section. Most are Hugging Face's. */
#include "driver/config/key_rows.h"

#define RATE NUMBER(0, 0.999)
#define ACTIVATION CHOICE("relu", "gelu", "gelu_new", "gelu_pytorch_tanh", "silu", "swish")
#define T5 .models = SBP_FOR_T5
#define GPT2 .models = SBP_FOR_GPT2
#define LLAMA .models = SBP_FOR_LLAMA
#define BERT .models = SBP_FOR_BERT
#define LLAMA_AND_BERT .models = (SBP_FOR_LLAMA | SBP_FOR_BERT)
#define GRAPH .models = SBP_FOR_GRAPH
#define ENTRIES .type = SBP_KEY_ENTRIES, GRAPH
#define OR_NULL .may_be_null = true
#define TOKEN .most = 1 << 30, T5, .is_harmless = true, OR_NULL
#define UNSUPPORTED .type = SBP_KEY_OPAQUE, .supported = (const char *const[]){NULL}, OR_NULL
#define BUILT_IN .models = (SBP_FOR_GRAPH - 1)

const sbp_key sbp_model_keys[] = {
    {"model.from",
     "A model file (.onnx, .pbtxt, .xml), or a Hugging Face config.json or its folder",
     .type = SBP_KEY_PATH},
    {"model.model_type", "The pretraining model",
     CHOICE("t5", "mt5", "gpt2", "llama", "mistral", "qwen2", "bert", "albert")},
    {"model.inputs",
     "The shapes of a graph's inputs in one micro-batch, or the extents of named dimensions",
     ENTRIES},
    {"model.parameters", "The shapes of model.graph's parameters", ENTRIES},
    {"model.graph", "From each op's name to its op, its inputs and its attributes", ENTRIES},
    {"model.rules", "From the names of new ops to their rules, as in mk,kn->mn sum=k", ENTRIES},
    {"model.outputs", "The tensors to compute, in place of the graph's own results",
     .type = SBP_KEY_NAMES, GRAPH},
    {"model.loss", "The tensor that training minimises", .type = SBP_KEY_NAME, GRAPH},
    {"model.training", "Whether a forward graph gets a backward pass and AdamW", BOOL, GRAPH},
    {"model.vocab_size", EXTENT},
    {"model.tie_word_embeddings", BOOL},
    {"model.is_causal", BOOL, BUILT_IN},
    {"model.quantization_config", .type = SBP_KEY_OPAQUE, OR_NULL},

    /* Hugging Face keys that make a model which sbp does not build. */
    {"model.add_cross_attention", BOOL, .supported = LIST("false"), OR_NULL},
    {"model.tie_encoder_decoder", BOOL, .supported = LIST("false"), T5, .is_harmless = true,
     OR_NULL},
    {"model.pruned_heads", UNSUPPORTED},
    {"model.per_layer_config", UNSUPPORTED},
    {"model.configuration_files", UNSUPPORTED},

    {"model.d_model", EXTENT, T5},
    {"model.d_kv", EXTENT, T5},
    {"model.d_ff", EXTENT, T5},
    {"model.num_heads", EXTENT, T5},
    {"model.num_layers", LAYERS, T5},
    {"model.num_decoder_layers", LAYERS, T5, OR_NULL},
    {"model.relative_attention_num_buckets", INTEGER(4, 1 << 20), T5},
    {"model.relative_attention_max_distance", INTEGER(1, 1e9), T5},
    {"model.dropout_rate", RATE, T5},
    {"model.layer_norm_epsilon", NUMBER(0, 1), .models = SBP_FOR_T5 | SBP_FOR_GPT2},
    {"model.initializer_factor", NUMBER(0, 1e6), T5},
    {"model.feed_forward_proj",
     CHOICE("relu", "gelu", "gelu_new", "silu", "swish", "gated-relu", "gated-gelu",
            "gated-gelu_new", "gated-silu", "gated-swish"),
     T5},
    {"model.dense_act_fn", ACTIVATION, T5},
    {"model.is_gated_act", BOOL, T5},
    {"model.scale_decoder_outputs", BOOL, T5},
    {"model.decoder_start_token_id", .type = SBP_KEY_INTEGER, TOKEN},
    {"model.pad_token_id", .type = SBP_KEY_INTEGER, TOKEN},
    {"model.eos_token_id", .type = SBP_KEY_IDS, TOKEN},

    {"model.n_embd", EXTENT, GPT2},
    {"model.n_inner", EXTENT, GPT2, OR_NULL},
    {"model.n_head", EXTENT, GPT2},
    {"model.n_layer", LAYERS, GPT2},
    {"model.n_positions", EXTENT, GPT2, .is_harmless = true},
    {"model.activation_function", ACTIVATION, GPT2},
    {"model.resid_pdrop", RATE, GPT2},
    {"model.embd_pdrop", RATE, GPT2},
    {"model.attn_pdrop", RATE, GPT2},
    {"model.scale_attn_weights", BOOL, GPT2, .is_harmless = true},
    {"model.scale_attn_by_inverse_layer_idx", BOOL, GPT2, .is_harmless = true, OR_NULL},

    {"model.hidden_size", EXTENT, LLAMA_AND_BERT},
    {"model.intermediate_size", EXTENT, LLAMA_AND_BERT},
    {"model.num_attention_heads", EXTENT, LLAMA_AND_BERT},
    {"model.num_hidden_layers", LAYERS, LLAMA_AND_BERT},
    {"model.max_position_embeddings", EXTENT, LLAMA_AND_BERT},
    {"model.hidden_act", ACTIVATION, LLAMA_AND_BERT},

    {"model.num_key_value_heads", EXTENT, LLAMA, OR_NULL},
    {"model.head_dim", EXTENT, LLAMA, OR_NULL},
    {"model.attention_dropout", RATE, LLAMA, OR_NULL},
    {"model.rms_norm_eps", NUMBER(0, 1), LLAMA},
    {"model.attention_bias", BOOL, .models = 1 << SBP_MODEL_LLAMA, OR_NULL},
    {"model.mlp_bias", BOOL, .models = 1 << SBP_MODEL_LLAMA, OR_NULL},
    {"model.sliding_window", INTEGER(0, 1e15), LLAMA, OR_NULL},
    {"model.use_sliding_window", BOOL, LLAMA, OR_NULL},
    {"model.max_window_layers", INTEGER(0, 1 << 30), .models = 1 << SBP_MODEL_QWEN2,
     .is_harmless = true, OR_NULL},
    {"model.layer_types", .type = SBP_KEY_CHOICES,
     .choices = LIST("full_attention", "sliding_attention", "attention"),
     .models = 1 << SBP_MODEL_MISTRAL | 1 << SBP_MODEL_QWEN2, .is_harmless = true, OR_NULL},

    {"model.type_vocab_size", EXTENT, BERT},
    {"model.hidden_dropout_prob", RATE, BERT},
    {"model.attention_probs_dropout_prob", RATE, BERT},
    {"model.layer_norm_eps", NUMBER(0, 1), BERT},
    {"model.position_embedding_type", CHOICE("absolute"), BERT, OR_NULL},
    {"model.is_decoder", BOOL, .models = 1 << SBP_MODEL_BERT, .is_harmless = true, OR_NULL},
    {"model.embedding_size", EXTENT, .models = SBP_FOR_ALBERT},
    {"model.num_hidden_groups", LAYERS, .models = SBP_FOR_ALBERT},
    {"model.inner_group_num", LAYERS, .models = SBP_FOR_ALBERT},

    /* Hugging Face keys that do not change a plan. */
    {.name = "model.architectures"},
    {.name = "model.bos_token_id"},
    {.name = "model.classifier_dropout"},
    {.name = "model.classifier_dropout_prob"},
    {.name = "model.dtype"},
    {.name = "model.gradient_checkpointing"},
    {.name = "model.initializer_range"},
    {.name = "model.is_encoder_decoder"},
    {.name = "model.n_ctx"},
    {.name = "model.output_past"},
    {.name = "model.pretraining_tp"},
    {.name = "model.reorder_and_upcast_attn"},
    {.name = "model.return_dict"},
    {.name = "model.rope_parameters"},
    {.name = "model.rope_scaling"},
    {.name = "model.rope_theta"},
    {.name = "model.summary_activation"},
    {.name = "model.summary_first_dropout"},
    {.name = "model.summary_proj_to_labels"},
    {.name = "model.summary_type"},
    {.name = "model.summary_use_proj"},
    {.name = "model.task_specific_params"},
    {.name = "model.tokenizer_class"},
    {.name = "model.torch_dtype"},
    {.name = "model.transformers_version"},
    {.name = "model.transformers_weights"},
    {.name = "model.use_cache"},
    {.name = "model._name_or_path"},
};
const int sbp_model_key_count = SBP_COUNT(sbp_model_keys);
