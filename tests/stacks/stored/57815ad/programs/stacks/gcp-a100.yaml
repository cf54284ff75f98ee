# Eight 80 GB A100s on two nodes, reserved for as long as they run.
ttl: 12h
pools:
  train:
    cloud: gcp
    gpu: a100-80gb:4
    nodes: 2
    regions: [us-central1, europe-west4]
    reservation: create
    image: ../images/pytorch.yaml
