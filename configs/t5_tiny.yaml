# A tiny T5 that pretrains from scratch on the bytes of this project's manual, on any number of ranks.
#   mpirun -n 4 sbp train configs/t5_tiny.yaml --save run
model:
  model_type: t5
  vocab_size: 384
  d_model: 64
  d_kv: 16
  d_ff: 128
  num_heads: 4
  num_layers: 2
  feed_forward_proj: gated-gelu
  dropout_rate: 0.1
data:
  text: ../docs/*.md
  validation: 0.05
train:
  global_batch: 16
  sequence_length: 64
  steps: 400
  optimizer: {type: adamw, lr: 1e-2, weight_decay: 0.01, clip_norm: 1.0}
  schedule: {type: cosine, warmup_steps: 20}
device: cpu # so that 4 ranks need no 4 GPUs
