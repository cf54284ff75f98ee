"""The programs of a host that has to build its environments."""

import os
import shlex
import shutil
import sys

# Compiling every file of a mirrored environment takes longer than all the rest of such a test, whose jobs import few
# of them. tests/images/test_building.py builds with uv as it is.
UV_WITHOUT_BYTECODE = """\
#!/bin/sh
for argument; do
  shift
  [ "$argument" = --compile-bytecode ] || set -- "$@" "$argument"
done
exec {uv} "$@"
"""


def bare_path(folder):
    """Put uv and a Python with no packages in `folder`, and return a host's PATH that starts there."""
    folder.mkdir()
    (folder / "uv").write_text(UV_WITHOUT_BYTECODE.format(uv=shlex.quote(shutil.which("uv"))))
    (folder / "uv").chmod(0o755)
    (folder / "python{}.{}".format(*sys.version_info)).symlink_to(os.path.realpath(sys.executable))
    return f"{folder}:/usr/bin:/bin"
