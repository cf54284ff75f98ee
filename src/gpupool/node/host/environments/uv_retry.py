"""Runs the uv command that it is given, and runs it another way where that mends its failure.

It is a script that needs only Python, so that a Dockerfile can hold it too.
"""

from __future__ import annotations

import contextlib
import glob
import os
import re
import subprocess
import sys
import tempfile

UNNAMED = ""


def run(command: list[str], variables: dict[str, str]) -> str | None:
    """Run a command and show its output. Returns that output on one line if it failed, else None."""
    lines = []
    env = {**os.environ, **variables}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace") as uv:
        for line in uv.stdout or ():
            print(line, end="", flush=True)
            lines.append(line)
    # uv wraps its messages and draws a margin beside them.
    return re.sub(r"[\s\u2502]+", " ", "".join(lines)) if uv.returncode else None


def say(text: str) -> None:
    """Print a line of our own among uv's."""
    print(text, flush=True)


def failed_build(failure: str) -> str | None:
    """The package that could not be built. uv does not know a folder's or a repository's name by then."""
    if not re.search("(?i)build backend", failure):
        return None
    named = re.search(r"Failed to (?:download and )?build:? `([\w.-]+)(?:==| @ |`)", failure)
    return named[1] if named else UNNAMED


def is_about_torch(failure: str) -> bool:
    """Whether a failure names torch, or a package that PyTorch's index serves with it."""
    without_other_urls = re.sub(r"\w+://(?!download\.pytorch\.org)\S+", "", failure)
    return bool(re.search("torch|triton|xformers|vllm|fbgemm", without_other_urls))


def is_about(text: str, packages: list[str]) -> bool:
    """Whether a requirement, or a package's table in a pylock.toml, is for one of these."""
    if "://" in text.split(" ")[0] or text.startswith("-e "):
        return UNNAMED in packages and ".whl" not in text
    named = re.match(r'(?:\[\[packages\]\]\s+name = ")?(\w[\w.-]*)', text)
    return bool(named and re.sub(r"[-_.]+", "-", named[1]).lower() in packages)


def without(command: list[str], packages: list[str], cleanup: contextlib.ExitStack) -> list[str]:
    """The command, changed to install all but these packages."""

    def write(text: str, folder: str, suffix: str) -> str:
        descriptor, path = tempfile.mkstemp(prefix="pylock.", suffix=suffix, dir=folder)
        cleanup.callback(os.unlink, path)
        with open(descriptor, "w", encoding="utf-8") as file:
            file.write(text)
        return os.path.relpath(path)

    names = [name for name in packages if name != UNNAMED]
    if command[1] == "sync":
        return [*command, *(f"--no-install-package={name}" for name in names)]
    changed = list(command)
    for index, path in enumerate(command):
        if index and command[index - 1] in ("-r", "--override") and path != "pyproject.toml":
            with open(path, encoding="utf-8") as file:
                starts = r"(?m)^(?=\[\[packages\]\])" if path.endswith(".toml") else "(?m)^"
                kept = [part for part in re.split(starts, file.read()) if not is_about(part, packages)]
            changed[index] = write("".join(kept), os.path.dirname(path) or ".", os.path.splitext(path)[1])
    if names and not any(part.startswith("pylock") for part in command):
        # This also keeps out a package that another one asks for.
        changed += ["--override", write("".join(f"{name}; sys_platform == 'none'\n" for name in names), ".", ".txt")]
    return changed


def install(command: list[str], variables: dict[str, str], later: list[str], sees_installed: bool) -> str | None:
    """Install all but the packages in `later`, and return the failure's output if there is one.

    A package that imports others while it builds, as flash-attn does, goes after them. With `sees_installed`, builds
    can import what the environment has.
    """

    def attempt() -> str | None:
        with contextlib.ExitStack() as cleanup:
            changed = without(command, later, cleanup) if later else command
            if not sees_installed:
                return run(changed, variables)
            # The build still gets the tools that it declares. What it makes fits only these packages: never cache it.
            scripts = os.path.dirname(command[command.index("--python") + 1])
            site = glob.glob(f"{glob.escape(scripts)}/../lib/python3*/site-packages")
            view = {"PYTHONPATH": os.pathsep.join(site), "PATH": scripts + os.pathsep + os.environ.get("PATH", "")}
            return run([*changed, "--no-cache"], {**variables, **view})

    failure = attempt()
    if not failure:
        return None
    package = failed_build(failure)
    lacked_a_module = re.search("No module named|(?i:import|torch)", failure)
    if package is None or package in later or not lacked_a_module:
        return failure
    say(f"{package or 'A package'} may need other packages while it builds. Installing those first.")
    rest = install(command, variables, [*later, package], sees_installed)
    if rest and failed_build(rest) is None:
        return rest
    return attempt() if sees_installed else install(command, variables, later, sees_installed=True)


def install_preferring_wheels(command: list[str], variables: dict[str, str]) -> str | None:
    """Install as with pip's --prefer-binary: an older wheel goes before a newer source archive."""
    from_source: list[str] = []
    while True:
        flags = ["--only-binary=:all:", *(f"--no-binary={name}" for name in from_source)]
        failure = install([*command, *flags], variables, [], sees_installed=False)
        if not failure or not re.search("(?i)building (from )?source.* is disabled|no usable wheels", failure):
            return failure
        lacking = set(re.findall(r"Wheels are required for `([\w.-]+)`", failure)) - set(from_source)
        if not lacking:
            say("Some requirement is a source, so uv cannot prefer wheels. Taking each package's newest release.")
            return install(command, variables, [], sees_installed=False)
        say(f"No wheel of {', '.join(sorted(lacking))} fits. Building from source.")
        from_source += lacking


def main(command: list[str], variables: dict[str, str]) -> int:
    """Run uv, retry where a known remedy applies, and return the exit code."""
    if "--prefer-binary" in command:
        failure = install_preferring_wheels([part for part in command if part != "--prefer-binary"], variables)
    else:
        failure = install(command, variables, [], sees_installed=False)
    if not failure:
        return 0
    if "unable to detect version" in failure and not variables:
        say("A package takes its version from git, whose history is not sent. It is installed as version 0.0.0.")
        return main(command, {"SETUPTOOLS_SCM_PRETEND_VERSION": "0.0.0"})
    if failed_build(failure) is not None:
        if missing := re.search(r"No module named '(\w+)", failure):
            say(f"A package imports {missing[1]} while it builds. List the package that has it in the image too.")
    elif "--torch-backend" in command and is_about_torch(failure):
        # The backend also takes over torch's companions, and PyTorch's index lacks many of their releases.
        at = command.index("--torch-backend")
        say(f"PyTorch's {command[at + 1]} index did not serve these requirements. Trying the usual index.")
        return main([*command[:at], *command[at + 2 :]], variables)
    elif "--index-strategy" in failure:
        say(
            "uv takes a package only from the first index that has it, so that no stranger can replace a private one. "
            "If you trust all of these indexes, add the line `--index-strategy unsafe-best-match` to the image's pip, "
            "or export UV_INDEX_STRATEGY=unsafe-best-match."
        )
    return 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:], {}))
