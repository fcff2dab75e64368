# A tiny T5 that learns one fixed batch from scratch, on any number of ranks.
#   mpirun -n 4 sbp train configs/t5_tiny.yaml --set parallel.mesh=2x2
model:
  model_type: t5
  vocab_size: 96
  d_model: 64
  d_kv: 16
  d_ff: 128
  num_heads: 4
  num_layers: 2
  feed_forward_proj: gated-gelu
  dropout_rate: 0.1
data:
  batch: ../tests/data/t5-golden/gated/batch.safetensors
train:
  steps: 20
  optimizer: {type: adamw, lr: 1e-2, weight_decay: 0.01, clip_norm: 1.0}
