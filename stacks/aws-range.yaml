# Up to four spot L4s, which come as jobs need them and are replaced when AWS takes them back.
budget: 50
pools:
  sweep:
    cloud: aws
    gpu: l4
    nodes: 0..4
    regions: [iad, ord]
    capacity: [spot, on-demand]
