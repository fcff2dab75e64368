# A small Llama, for the training benchmark on CPUs.
model:
  model_type: llama
  vocab_size: 16000
  hidden_size: 256
  intermediate_size: 768
  num_attention_heads: 4
  num_key_value_heads: 2
  num_hidden_layers: 6
data:
  text: ../docs/*.md
train:
  global_batch: 8
  sequence_length: 256
  steps: 10
  precision: fp32
  optimizer: {type: adamw, lr: 1e-3, weight_decay: 0.01}
device: cpu
