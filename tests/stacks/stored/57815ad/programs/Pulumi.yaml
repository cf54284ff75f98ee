name: gpupool
description: GPU pools, declared in stacks/
runtime: python
main: stacks/
options:
  # Nodes end themselves, so the state is checked against the cloud first.
  refresh: always
