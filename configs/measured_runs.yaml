# yaml-language-server: $schema=config.schema.json
# For sbp fit. The runs are of Megatron-LM on one node of B200s, with Llama 3 70B cut to 12 layers,
# as published in MooreThreads/SimuMax (Apache-2.0). docs/fitting.md describes the keys.
model:
  model_type: llama
  hidden_size: 8192
  intermediate_size: 28672
  num_hidden_layers: 12
  num_attention_heads: 64
  num_key_value_heads: 8
  vocab_size: 128256
train: {sequence_length: 4096, micro_batch: 1}
cluster: {device: b200, nodes: 1, devices_per_node: 8}
parallel: {target: megatron, cp: 1, stages: 1, zero: 1, recompute: none, sequence_parallel: true}
software: {overlap: []}
runs:
  - train.global_batch: 16
    parallel.tp: 2
    measured: {step_seconds: 0.7255, allocated: 60.68GiB, reserved: 62.53GiB}
  - train.global_batch: 8
    parallel.tp: 4
    measured: {step_seconds: 0.4098, allocated: 39.07GiB, reserved: 40.18GiB}
  - train.global_batch: 4
    parallel.tp: 8
    measured: {step_seconds: 0.2809, allocated: 28.29GiB, reserved: 29.12GiB}
  - train.global_batch: 16
    parallel: {tp: 1, stages: 2, interleave: 1, sequence_parallel: false}
    measured: {step_seconds: 0.843, allocated: 66.55GiB, reserved: 70.88GiB}
  - {train.global_batch: 128, parallel.tp: 2, measured: {step_seconds: 5.3765}}
  - {train.global_batch: 32, parallel.tp: 8, measured: {step_seconds: 2.0737}}
