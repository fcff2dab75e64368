# The model for which plan files and cluster files are fuzzed, and of tests/data/stored/graph-plan-1.json.
model:
  inputs: {x: [8, 16]}
  parameters: {a: [16, 32], b: [32, 16], c: [16, 32], d: [32, 16]}
  graph:
    up: {op: matmul, inputs: [x, a]}
    down: {op: matmul, inputs: [up, b]}
    up_again: {op: matmul, inputs: [down, c]}
    down_again: {op: matmul, inputs: [up_again, d]}
    loss: {op: sum, inputs: [down_again]}
  loss: loss
