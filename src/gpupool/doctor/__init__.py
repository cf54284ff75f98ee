"""What `gpupool doctor` checks: this machine, the accounts, and with --live a real node of each pool."""
