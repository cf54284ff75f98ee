# Two nodes on this machine. Where it has fewer than four GPUs, the ranks run on the CPU.
pools:
  main:
    cloud: local
    nodes: 2
    gpus_per_node: 2
