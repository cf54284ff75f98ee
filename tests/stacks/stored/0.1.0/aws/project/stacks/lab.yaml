ttl: 6h
tags: {team: vision}
pools:
  train: {cloud: aws, gpu: l4, nodes: 2, regions: us-east-2, image: ../images/video.yaml}
  efa: {cloud: aws, machine_type: g6e.24xlarge, nodes: 2, regions: us-east-2}
  spot: {cloud: aws, gpu: t4, regions: us-east-2, capacity: spot}
  held: {cloud: aws, gpu: a10g, regions: us-east-2, reservation: cr-00000000000000001}
  made: {cloud: aws, gpu: t4, regions: us-east-2, reservation: create, reserve_for: 3600d}
