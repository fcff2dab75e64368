# Three layers of Qwen3-30B-A3B, with a smaller vocabulary.
model:
  model_type: qwen3_moe
  vocab_size: 32000
  hidden_size: 2048
  head_dim: 128
  num_attention_heads: 32
  num_key_value_heads: 4
  num_hidden_layers: 3
  num_experts: 128
  num_experts_per_tok: 8
  moe_intermediate_size: 768
  norm_topk_prob: true
data:
  text: ../docs/*.md
train:
  global_batch: 4
  sequence_length: 4096
  precision: bf16
  steps: 15
  optimizer: {type: adamw, lr: 1e-4, weight_decay: 0.01}
device: cuda
