# What gpu-check.sh trains and times on the stand-in, in place of bench/mt5_one_gpu.yaml.
model:
  model_type: mt5
  vocab_size: 384
  d_model: 32
  d_kv: 16
  d_ff: 48
  num_heads: 2
  num_layers: 1
  feed_forward_proj: gated-gelu
  tie_word_embeddings: false
  dropout_rate: 0.1
data:
  text: ../../docs/*.md
train:
  global_batch: 2
  sequence_length: 32
  target_length: 16
  precision: bf16
  steps: 4
  optimizer: {type: adamw, lr: 1e-4, weight_decay: 0.01}
device: cuda
