# The mT5 of configs/mt5_2x4.yaml, with the 8 samples that one of its GPUs takes at a time.
model:
  model_type: mt5
  vocab_size: 12900
  d_model: 768
  d_kv: 64
  d_ff: 3072
  num_heads: 12
  num_layers: 12
  feed_forward_proj: gated-gelu
  tie_word_embeddings: false
  dropout_rate: 0.1
data:
  text: ../docs/*.md
train:
  global_batch: 8
  sequence_length: 512
  target_length: 114
  precision: bf16
  steps: 40
  optimizer: {type: adamw, lr: 1e-4, weight_decay: 0.01}
device: cuda
