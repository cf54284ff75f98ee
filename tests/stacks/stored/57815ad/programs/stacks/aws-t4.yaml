# The smallest GPU machine on AWS.
ttl: 4h
pools:
  main:
    cloud: aws
    gpu: t4
    regions: [us-east-1, us-west-2]
