"""The programs of a host that has to build its environments."""

import os
import shutil
import sys


def bare_path(folder):
    """Put uv and a Python with no packages in `folder`, and return a host's PATH that starts there."""
    folder.mkdir()
    (folder / "uv").symlink_to(shutil.which("uv"))
    (folder / "python{}.{}".format(*sys.version_info)).symlink_to(os.path.realpath(sys.executable))
    return f"{folder}:/usr/bin:/bin"
