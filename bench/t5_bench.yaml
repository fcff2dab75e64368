# The training benchmark: 16.05M parameters, and 43.4 GFLOP of matrix products a step.
model:
  model_type: t5
  vocab_size: 12900
  d_model: 256
  d_kv: 64
  d_ff: 1024
  num_heads: 4
  num_layers: 4
  feed_forward_proj: gated-gelu
  tie_word_embeddings: false
  dropout_rate: 0.1
data:
  text: ../docs/*.md
train:
  global_batch: 8
  sequence_length: 128
  target_length: 32
  steps: 10
  precision: fp32
  optimizer: {type: adamw, lr: 1e-3, weight_decay: 0.01}
device: cpu
