# yaml-language-server: $schema=config.schema.json
# DeepSeek V3, whose sizes are its family's defaults, on 2,048 H800s. The search takes about a minute.
model:
  model_type: deepseek_v3
train:
  global_batch: 15360
  sequence_length: 4096
  precision: fp8
  tokens: 14.8T
cluster:
  device: h800
  nodes: 256
  devices_per_node: 8
