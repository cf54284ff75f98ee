ttl: 6h
tags: {team: vision}
pools:
  train: {cloud: gcp, gpu: l4, nodes: 2, regions: us-central1, image: ../images/video.yaml}
  spot: {cloud: gcp, gpu: t4, regions: us-central1, capacity: spot}
  ssd: {cloud: gcp, gpu: a100-80gb, regions: europe-west4}
  held: {cloud: gcp, gpu: l4, regions: us-central1, reservation: held}
