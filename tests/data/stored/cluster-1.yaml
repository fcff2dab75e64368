# Measured by sbp calibrate on 2 ranks. Use it with cluster.from.
device:
  fp32_flops: 92143 MFLOP/s
  memory_bandwidth: 12680 MB/s
  launch_latency: 63 ns
  link_bandwidth: 1999 MB/s
  link_ramp: 0 kB
  link_latency: 1399 ns
  collective_latency: 0 # it is part of the hops'
  overlap: 0 # the cores that compute also move the data
nodes: 1
devices_per_node: 2
memory: 12051 MiB
reserved: 0 MiB
# The network was not measured. Set `network` before planning for several nodes.
