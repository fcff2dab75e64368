# yaml-language-server: $schema=config.schema.json
# A graph that is written out, with an op of its own: a feed-forward block of 8 experts, whose
# tokens are already routed. docs/importing.md describes the keys.
model:
  inputs:
    tokens: [32, 8, 256, 1024] # samples, experts, tokens for each, width
  parameters:
    up: [8, 1024, 4096]
    down: [8, 4096, 1024]
  rules:
    expert_product: "betk,ekn->betn sum=k linear=0,1"
  graph:
    hidden: {op: expert_product, inputs: [tokens, up]}
    active: {op: gelu, inputs: [hidden]}
    mixed: {op: expert_product, inputs: [active, down]}
    result: {op: add, inputs: [mixed, tokens]}
    squares: {op: power, inputs: [result], exponent: 2}
    loss: {op: sum, inputs: [squares]}
  loss: loss
cluster:
  device: a100-80gb
  nodes: 1
  devices_per_node: 8
