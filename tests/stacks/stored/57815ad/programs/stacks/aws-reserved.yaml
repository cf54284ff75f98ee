# Reserves two A10G machines for a day. For a reservation or Capacity Block that you have, give its id.
ttl: 1d
pools:
  train:
    cloud: aws
    gpu: a10g
    nodes: 2
    regions: [us-east-1]
    reservation: create
