# yaml-language-server: $schema=config.schema.json
# Qwen3-30B-A3B, a mixture of 128 experts, on two nodes of H100s.
model:
  model_type: qwen3_moe
  vocab_size: 151936
  hidden_size: 2048
  num_hidden_layers: 48
  num_attention_heads: 32
  num_key_value_heads: 4
  head_dim: 128
  num_experts: 128
  num_experts_per_tok: 8
  moe_intermediate_size: 768
  norm_topk_prob: true
  rope_theta: 1000000
train:
  global_batch: 256
  sequence_length: 4096
  tokens: 100B
cluster:
  device: h100
  nodes: 2
  devices_per_node: 8
  price: 2.5
