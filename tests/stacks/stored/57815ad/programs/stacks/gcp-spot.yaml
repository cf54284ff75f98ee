# Spot L4s for a sweep, divided over two regions.
ttl: 8h
pools:
  sweep:
    cloud: gcp
    gpu: l4
    nodes: 6
    memory: 48GB
    regions: [europe-west4, us-central1]
    placement: spread
    capacity: spot
