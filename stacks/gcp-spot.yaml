# Spot L4s for a sweep, divided over two regions.
# Their disks take 600 GB of SSD_TOTAL_GB in each, and many projects allow 500: `gpupool doctor gcp-spot` checks.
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
