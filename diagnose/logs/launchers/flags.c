/* Fixes, as the flags of the frameworks that take a degree for each kind of parallelism. */
#include "diagnose/logs/dialect.h"

static const char only_tensors[] =
    "--tensor-model-parallel-size $ --pipeline-model-parallel-size 1 --context-parallel-size 1";

static const char only_tensors_and_shards[] =
    "--parallelism.tensor_parallel_degree $ --parallelism.pipeline_parallel_degree 1 \\\n"
    "--parallelism.context_parallel_degree 1 --parallelism.data_parallel_replicate_degree 1 \\\n"
    "--parallelism.data_parallel_shard_degree -1";

const sbp_log_dialect sbp_flagless_log = {.title = "the framework"};

const sbp_log_dialect sbp_megatron_log = {
    .name = "megatron",
    .title = "Megatron",
    .degree_flag = {[SBP_DEGREE_TENSOR] = "--tensor-model-parallel-size $",
                    [SBP_DEGREE_PIPELINE] = "--pipeline-model-parallel-size $",
                    [SBP_DEGREE_EXPERT] = "--expert-model-parallel-size $",
                    [SBP_DEGREE_SEQUENCE] = "--context-parallel-size $",
                    [SBP_DEGREE_MODEL] = only_tensors},
    .size_flag = {[SBP_QUANTITY_VOCABULARY] = "--padded-vocab-size $",
                  [SBP_QUANTITY_SEQUENCE] = "--seq-length $",
                  [SBP_QUANTITY_BATCH] = "--global-batch-size $"},
    .repeats_key_value_heads = true,
    .pads_vocabulary = true};

const sbp_log_dialect sbp_deepspeed_log = {
    .name = "deepspeed",
    .title = "DeepSpeed",
    .degree_flag = {[SBP_DEGREE_TENSOR] =
                        "deepspeed.init_inference(model, tensor_parallel={\"tp_size\": $})",
                    [SBP_DEGREE_EXPERT] = "ep_size=$",
                    [SBP_DEGREE_SEQUENCE] = "sequence_parallel_size=$"},
    .size_flag = {[SBP_QUANTITY_SEQUENCE] =
                      "tokenizer(texts, padding=\"max_length\", max_length=$)",
                  [SBP_QUANTITY_VOCABULARY] = "model.resize_token_embeddings($)",
                  [SBP_QUANTITY_BATCH] = "\"train_batch_size\": $"}};

/* Its tensor parallelism for training. */
const sbp_log_dialect sbp_autotp_log = {
    .name = "deepspeed",
    .title = "DeepSpeed",
    .degree_flag = {[SBP_DEGREE_TENSOR] = "\"tensor_parallel\": {\"autotp_size\": $}"}};

const sbp_log_dialect sbp_sglang_log = {
    .name = "sglang",
    .title = "SGLang",
    .degree_flag = {[SBP_DEGREE_TENSOR] = "--tp-size $", [SBP_DEGREE_EXPERT] = "--ep-size $"},
    .repeats_key_value_heads = true,
    .pads_vocabulary = true};

const sbp_log_dialect sbp_tgi_log = {
    .name = "tgi", .title = "TGI", .degree_flag = {[SBP_DEGREE_TENSOR] = "--num-shard $"}};

const sbp_log_dialect sbp_vllm_log = {
    .name = "vllm",
    .title = "vLLM",
    .degree_flag = {[SBP_DEGREE_TENSOR] = "--tensor-parallel-size $",
                    [SBP_DEGREE_PIPELINE] = "--pipeline-parallel-size $",
                    [SBP_DEGREE_EXPERT] = "--tensor-parallel-size $ --data-parallel-size 1"},
    .repeats_key_value_heads = true,
    .pads_vocabulary = true,
    .has_uneven_stages = true};

const sbp_log_dialect sbp_torchtitan_log = {
    .name = "torchtitan",
    .title = "torchtitan",
    .degree_flag = {[SBP_DEGREE_TENSOR] = "--parallelism.tensor_parallel_degree $",
                    [SBP_DEGREE_PIPELINE] = "--parallelism.pipeline_parallel_degree $",
                    [SBP_DEGREE_EXPERT] = "--parallelism.expert_parallel_degree $",
                    [SBP_DEGREE_SEQUENCE] = "--parallelism.context_parallel_degree $",
                    [SBP_DEGREE_MODEL] = only_tensors_and_shards},
    .size_flag = {[SBP_QUANTITY_SEQUENCE] = "--training.seq_len $",
                  [SBP_QUANTITY_BATCH] = "--training.global_batch_size $"}};
