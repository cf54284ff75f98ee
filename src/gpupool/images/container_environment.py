"""The instructions that build a container's Python environment.

A Dockerfile that stands alone runs uv and micromamba itself. One whose context gpupool fills runs the nodes' own
scripts, which also mend the failures that no definition foretells.
"""

from __future__ import annotations

import json
import logging
import re
from collections.abc import Iterator
from pathlib import Path

from gpupool.images.instructions import copy, run, write_file
from gpupool.images.templating import NODE_SOURCES
from gpupool.node.host.environments import installing
from gpupool.protocol.recipe import Recipe

log = logging.getLogger(__name__)

PREFIX = "/opt/env"
PYTHONS = "/opt/python"
"""Where uv puts a Python that the base image lacks."""
SENT_IN_CONTEXT = "sent"
"""The folder of a filled context that holds the caller's files."""
_SENT = f"{PREFIX}/sent"
_WORK = "/tmp"
_TOOLS = "/opt/tools"
_MICROMAMBA = "mambaorg/micromamba:2"
# These import torch while they build, and do not declare it.
_TORCH_EXTENSIONS = r"(?i)(apex|causal.conv1d|deepspeed|flash.attn|mamba.ssm|torch.(cluster|scatter|sparse))"
_NAME_ENDS = r"(?![\w.-])"
_OPTIONS_WITH_A_VALUE = ("-e", "--index-url", "--extra-index-url", "--find-links", "--no-binary", "--only-binary")
# Longer lists go in a file, which has no limit.
_MOST_ARGUMENTS = 100


def needs_uv(recipe: Recipe) -> bool:
    """Whether uv has any part in building the environment."""
    return recipe["kind"] != "conda" or bool(installing.steps(recipe, PREFIX, _WORK, _SENT))


def plain_instructions(recipe: Recipe) -> Iterator[str]:
    """Build the environment with no file of gpupool's. The context is the recipe's root, if it has one."""
    if recipe["kind"] == "conda":
        yield f"COPY --from={_MICROMAMBA} /bin/micromamba /usr/local/bin/"
        yield run(_micromamba_command(recipe))
    if not needs_uv(recipe):
        return
    yield from _uv_and_environment(recipe, ["uv"])
    yield from _callers_files(recipe)
    if "--prefer-binary" in recipe["requirements"]:
        yield "# uv has no --prefer-binary, so it takes each package's newest release. `gpupool image build` has it."
    requirements = [line for line in recipe["requirements"] if line != "--prefer-binary"]
    first = [line for line in requirements if not _may_import_torch(line, recipe)]
    if first == requirements:
        yield from _install({**recipe, "requirements": requirements})
        return
    if recipe.get("files") or any(line.startswith("-e ") or not line.startswith("-") for line in first):
        yield from _install({**recipe, "requirements": first})
    yield "# The rest may import torch while it builds."
    minor = ".".join(recipe["python"].split(".")[:2])
    yield f"ENV PYTHONPATH={PREFIX}/lib/python{minor}/site-packages"
    yield from _install({**recipe, "requirements": requirements})


def scripted_instructions(recipe: Recipe) -> Iterator[str]:
    """Build the environment as a node does, from a context that holds `script_files` and the caller's files."""
    is_conda = recipe["kind"] == "conda"
    yield from _uv_and_environment(recipe, ["uv", installing.RATTLER] if is_conda else ["uv"])
    if is_conda:
        yield copy("conda.py", f"{_WORK}/")
        yield run([f"{_TOOLS}/bin/python", f"{_WORK}/conda.py", PREFIX, installing.conda_order(recipe)])
    if recipe.get("sent") or recipe.get("files"):
        yield copy(SENT_IN_CONTEXT, _SENT)
        yield f"ENV {installing.SENT}={_SENT}"
    for name in ["uv_retry.py", *installing.requirement_files(recipe)]:
        yield copy(name, f"{_WORK}/")
    for step in installing.steps(recipe, PREFIX, _WORK, _SENT):
        yield run(["cd", step.folder], [f"{_TOOLS}/bin/python", f"{_WORK}/uv_retry.py", "uv", *step.arguments])


def script_files(recipe: Recipe) -> dict[str, str]:
    """Return the text of each file that `scripted_instructions` need, by its path in the context."""
    scripts = NODE_SOURCES / "host" / "environments"
    files = {name: (scripts / name).read_text(encoding="utf-8") for name in ("conda.py", "uv_retry.py")}
    for name, lines in installing.requirement_files(recipe).items():
        files[name] = "".join(f"{line}\n" for line in lines)
    for name, text in recipe.get("files", {}).items():
        files[f"{SENT_IN_CONTEXT}/{name}"] = text
    return files


def context_comment(recipe: Recipe) -> str | None:
    """Return the first line of a Dockerfile that stands alone, if it copies any of the caller's files."""
    if recipe.get("sent") or any(_is_unchanged(recipe, name) for name in recipe.get("files", {})):
        return f"# Its context is the folder {json.dumps(recipe['root'])}."
    return None


def _micromamba_command(recipe: Recipe) -> list[str]:
    # The solver picks GPU builds where it is told of a driver, and CPU builds where it is not.
    command = [f"CONDA_OVERRIDE_CUDA={recipe['cuda'] or ''}", "micromamba", "create", "--yes", f"--prefix={PREFIX}"]
    command += ["--channel-priority=flexible", "--override-channels"]
    command += [f"--channel={channel}" for channel in recipe["channels"]]
    return [*command, "--", *recipe["dependencies"]]


def _uv_and_environment(recipe: Recipe, tools: list[str]) -> Iterator[str]:
    """Install `tools`, and make the environment unless it is conda's."""
    variables = f"PATH={PREFIX}/bin:{_TOOLS}/bin:$PATH UV_NO_CACHE=1 UV_PYTHON_INSTALL_DIR={PYTHONS}"
    if any(name.endswith("uv.lock") for name in recipe.get("files", {})):
        variables += f" UV_PROJECT_ENVIRONMENT={PREFIX}"
    yield run(["python3", "-m", "venv", _TOOLS], [f"{_TOOLS}/bin/pip", "install", "--quiet", *tools])
    yield f"ENV {variables}"
    if recipe["kind"] != "conda":
        yield run(["mkdir", "-p", PYTHONS], ["uv", "venv", "--python", recipe["python"], PREFIX])


def _is_unchanged(recipe: Recipe, name: str) -> bool:
    """Whether a project's file is still as the image has it. A saved image outlives edits."""
    path = Path(recipe["root"], name)
    try:
        return path.read_text(encoding="utf-8").splitlines() == recipe["files"][name].splitlines()
    except (OSError, UnicodeError) as error:
        log.debug("The image's own text stands in for %s: %s", path, error)
        return False


def _callers_files(recipe: Recipe) -> Iterator[str]:
    paths = [sent["path"] for sent in recipe.get("sent", [])]
    for path in paths:
        yield copy(path, f"{_SENT}/{path}")
    for name, text in recipe.get("files", {}).items():
        if not _is_unchanged(recipe, name):
            yield from write_file(f"{_SENT}/{name}", text.splitlines())
        elif not any(Path(name).is_relative_to(path) for path in paths):
            yield copy(name, f"{_SENT}/{name}")


def _may_import_torch(line: str, recipe: Recipe) -> bool:
    """Whether a requirement is best built after the others: a known extension of torch, or a source beside torch."""
    if re.match(_TORCH_EXTENSIONS + _NAME_ENDS, line):
        return True
    is_source = "://" in line and ".whl" not in line and not line.startswith("--")
    names = [*recipe["requirements"], *recipe.get("dependencies", [])]
    return is_source and any(re.match(r"(?i)(\S+::)?(py)?torch" + _NAME_ENDS, name) for name in names)


def _install(recipe: Recipe) -> Iterator[str]:
    """Run uv, with the requirements on its command line where that means the same as a file."""
    files = {}
    for name, lines in installing.requirement_files(recipe).items():
        files[name] = [line.replace(installing.SENT_URL, f"file://{_SENT}") for line in lines]
    listed = _as_arguments(files.get("requirements.txt", []))
    if listed:
        del files["requirements.txt"]
    for name, lines in files.items():
        yield from write_file(f"{_WORK}/{name}", lines)
    for step in installing.steps(recipe, PREFIX, _WORK, _SENT):
        command = ["uv", *step.arguments]
        if listed and f"{_WORK}/requirements.txt" in command:
            at = command.index(f"{_WORK}/requirements.txt")
            command[at - 1 : at + 1] = listed
        yield run(command) if step.folder == _WORK else run(["cd", step.folder], command)


def _as_arguments(lines: list[str]) -> list[str] | None:
    """Turn the lines of a requirements.txt into uv's arguments. None if one of them works only in a file."""
    if len(lines) > _MOST_ARGUMENTS:
        return None
    arguments = []
    for line in lines:
        option, _, value = line.partition(" ")
        if "${" in line or " --hash" in line:
            return None
        if line == "--constraint constraints.txt":
            arguments += [option, f"{_WORK}/{value}"]
        elif option in _OPTIONS_WITH_A_VALUE:
            arguments += [option, value]
        elif line == "--no-index" or not line.startswith("-"):
            arguments.append(line)
        else:
            return None
    return arguments
