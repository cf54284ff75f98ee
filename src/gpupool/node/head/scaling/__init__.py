"""Pools that size themselves. `tick` and `decisions` are the queue's pure part, and `scaler` carries it out."""
