# An mT5 of 274,666,752 parameters on two nodes of four RTX 3080 Ti.
#   sbp plan configs/mt5_2x4.yaml
model:
  model_type: mt5
  vocab_size: 12900
  d_model: 768
  d_kv: 64
  d_ff: 3072
  num_heads: 12
  num_layers: 12
  num_decoder_layers: 12
  feed_forward_proj: gated-gelu
  tie_word_embeddings: false
  dropout_rate: 0.1
train:
  global_batch: 512
  accumulation: 8
  sequence_length: 512
  target_length: 114
  precision: fp16
cluster:
  device: rtx3080ti
  nodes: 2
  devices_per_node: 4
  network: 100Gb/s
parallel:
  mesh: [4, 2]
