name: own-program
runtime:
  name: python
  options:
    # Else the engine takes up a uv.lock or poetry.lock in any folder above, and syncs that environment.
    toolchain: pip
options:
  # Cloud nodes end themselves, so the state is checked against the cloud first.
  refresh: always
