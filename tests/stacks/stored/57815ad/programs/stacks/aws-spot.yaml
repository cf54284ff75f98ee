# Spot L4s for a sweep, and on-demand ones where there is no spot.
ttl: 8h
pools:
  sweep:
    cloud: aws
    gpu: l4
    nodes: 4
    regions: [iad, ord]
    capacity: [spot, on-demand]
