# The sizes of Llama 3.2 1B.
model:
  model_type: llama
  vocab_size: 128256
  hidden_size: 2048
  intermediate_size: 8192
  num_attention_heads: 32
  num_key_value_heads: 8
  num_hidden_layers: 16
  tie_word_embeddings: true
data:
  text: ../docs/*.md
train:
  global_batch: 4
  sequence_length: 2048
  precision: bf16
  steps: 15
  optimizer: {type: adamw, lr: 1e-4, weight_decay: 0.01}
device: cuda
