ttl: 12h
budget: 800
pools:
  train:
    cloud: aws
    gpu: h100:8
    nodes: 2
    regions: [us-east-2, us-west-2]
    capacity: [reserved, on-demand]
    reservation: cr-0123456789abcdef0
  sweep:
    cloud: gcp
    gpu: l4
    nodes: 6
    memory: 48GB
    regions: [ams, iad]
    placement: spread
    capacity: spot
