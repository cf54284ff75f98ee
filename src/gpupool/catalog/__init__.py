"""Plain data: the kinds of pool, and the GPUs, machines, regions and prices of the clouds."""
