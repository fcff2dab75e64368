# Llama 3.1 405B on 16,384 H100s. The search chooses the mesh, the pipeline and all else.
model:
  model_type: llama
  vocab_size: 128256
  hidden_size: 16384
  intermediate_size: 53248
  num_hidden_layers: 126
  num_attention_heads: 128
  num_key_value_heads: 8
train:
  global_batch: 2048
  sequence_length: 8192
cluster:
  device: h100
  nodes: 2048
  devices_per_node: 8
