# Llama 3.1 8B on 64 H100s. The search chooses the mesh, the pipeline and all else.
model:
  model_type: llama
  vocab_size: 128256
  hidden_size: 4096
  intermediate_size: 14336
  num_hidden_layers: 32
  num_attention_heads: 32
  num_key_value_heads: 8
  rms_norm_eps: 1e-5
  max_position_embeddings: 131072
  rope_theta: 500000
  rope_scaling: {rope_type: llama3, factor: 8, low_freq_factor: 1, high_freq_factor: 4, original_max_position_embeddings: 8192}
train:
  global_batch: 128
  sequence_length: 8192
cluster:
  device: h100
  nodes: 8
  devices_per_node: 8
