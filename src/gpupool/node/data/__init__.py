"""The data that a job reads and writes: its sources, its volumes, and the node's cache of both."""
