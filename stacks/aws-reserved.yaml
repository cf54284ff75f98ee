# Two A10G machines for a day. To use a reservation or Capacity Block that you have, give its id below.
ttl: 1d
pools:
  train:
    cloud: aws
    gpu: a10g
    nodes: 2
    regions: [us-east-1]
    # reservation: cr-0123456789abcdef0
