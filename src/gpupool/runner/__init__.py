"""The client of a stack: `nodes` reaches them, `packing` gathers code, and `jobs` submits and follows."""
