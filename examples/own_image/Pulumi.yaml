name: own-image
runtime:
  name: python
  options:
    # Else the engine takes up a uv.lock or poetry.lock in any folder above, and syncs that environment.
    toolchain: pip
