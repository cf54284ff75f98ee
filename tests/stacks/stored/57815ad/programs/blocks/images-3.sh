gpupool image render images/pytorch.yaml
gpupool image render images/pytorch.yaml --cloud-init g5.xlarge
