# The run that wrote the plan and the checkpoint beside it.
model: {model_type: t5, vocab_size: 384, d_model: 4, d_kv: 2, d_ff: 8, num_heads: 2, num_layers: 1, dropout_rate: 0.1}
data: {text: corpus.txt}
train: {global_batch: 4, sequence_length: 16, steps: 6, optimizer: {lr: 1e-2}}
device: cpu
