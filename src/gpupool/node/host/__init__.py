"""What every node does for a job: GPUs, environments, working folders and limits."""
