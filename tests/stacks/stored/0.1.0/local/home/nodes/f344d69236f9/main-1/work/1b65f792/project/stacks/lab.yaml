ttl: 3600d
idle_timeout: 2d
pools:
  main: {cloud: local, nodes: 2, gpus_per_node: 1}
