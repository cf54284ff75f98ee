# The cheapest GPU machine on GCP, until the T4 ends there on 2027-08-01. gcp-l4.yaml outlasts it.
ttl: 4h
pools:
  main:
    cloud: gcp
    gpu: t4
    regions: [us-central1, us-east1]
