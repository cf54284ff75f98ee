"""A stack's life: plan, up, failover, recovery and teardown."""
