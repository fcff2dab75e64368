# T5 v1.1 XXL, 11 billion parameters, on four nodes of eight H100.
#   sbp plan configs/t5_11b_h100.yaml
model:
  model_type: t5
  d_model: 4096
  d_ff: 10240
  num_heads: 64
  num_layers: 24
  feed_forward_proj: gated-gelu
  tie_word_embeddings: false
train:
  global_batch: 256
  accumulation: 2
  sequence_length: 512
cluster:
  device: h100
  nodes: 4
  devices_per_node: 8
parallel:
  mesh: [16, 2]
