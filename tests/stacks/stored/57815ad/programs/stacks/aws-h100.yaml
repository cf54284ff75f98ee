# Sixteen H100s for one training run, with EFA between the nodes.
ttl: 12h
budget: 800
pools:
  train:
    cloud: aws
    gpu: h100:8
    nodes: 2
    regions: [us-east-2, us-west-2]
    image: ../images/pytorch.yaml
