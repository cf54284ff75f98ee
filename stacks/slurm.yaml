# Your lab's Slurm cluster. Jobs get up to two nodes, which are given back after five idle minutes.
pools:
  lab:
    cloud: slurm
    login: me@cluster.example.com  # leave it out on the login node itself
    partition: gpu
    gpu: a100:4
    nodes: 0..2
    cpus: 16
    time_limit: 4h
