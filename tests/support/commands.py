"""Running the command line as a user does."""

import os
import subprocess


def run(*command, code=0, **options):
    """Run a command with no input, see that it exits with `code`, and return it with its output as text."""
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, **{"input": "", **options})
    assert done.returncode == code, f"{command} gave {done.returncode}:\n{done.stdout}\n{done.stderr}"
    return done


def gpupool(*arguments, **options):
    """Run the `gpupool` command, as `run` does."""
    return run("gpupool", *arguments, **options)


def not_waiting():
    """The environment for a plain `pulumi up` whose nodes never boot."""
    return {**os.environ, "GPUPOOL_NO_WAIT": "1"}
