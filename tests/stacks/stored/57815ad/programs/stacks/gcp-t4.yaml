# The smallest GPU machine on GCP, in the project of your credentials.
ttl: 4h
pools:
  main:
    cloud: gcp
    gpu: t4
    regions: [us-central1, us-east1]
