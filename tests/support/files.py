"""Reading a folder and waiting for a file, in a test or in its job."""

import os
import time
from pathlib import Path


def texts(folder):
    """The text of each file below a folder, by its name from there."""
    return {str(path.relative_to(folder)): path.read_text() for path in Path(folder).rglob("*") if path.is_file()}


def until(gate):
    while not os.path.exists(gate):
        time.sleep(0.02)
