"""Reading a folder and waiting for a file, in a test or in its job."""

import os
import subprocess
import time
from pathlib import Path


def texts(folder):
    """The text of each file below a folder, by its name from there."""
    return {str(path.relative_to(folder)): path.read_text() for path in Path(folder).rglob("*") if path.is_file()}


def until(gate):
    while not os.path.exists(gate):
        time.sleep(0.02)


def files_with(folder, texts):
    """The files under a folder that hold any of these texts."""
    patterns = [f"--regexp={text}" for text in texts]
    assert folder.is_dir()
    command = ["env", "LC_ALL=C", "grep", "-rlF", "--devices=skip", *patterns, folder]
    found = subprocess.run(command, capture_output=True, text=True)
    # On a disk that is in use, a file may go while it is searched.
    assert all(line.endswith("No such file or directory") for line in found.stderr.splitlines()), found.stderr
    return found.stdout.splitlines()
