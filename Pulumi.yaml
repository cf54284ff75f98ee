name: gpupool
description: GPU pools, declared in stacks/
runtime:
  name: python
  options:
    # Else the engine takes up a uv.lock or poetry.lock in any folder above, and syncs that environment.
    toolchain: pip
main: stacks/
options:
  # Nodes end themselves, so the state is checked against the cloud first.
  refresh: always
