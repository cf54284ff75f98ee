"""A conda environment, as a definition or an environment.yml gives it."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from pydantic import AfterValidator, Field

from gpupool.errors import SpecError, hide_credentials
from gpupool.spec.model import BadField, Model, OneOrMany, Text, beside_definition, describe
from gpupool.spec.requirements import Requirements, is_file_name, refuse_credential

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from gpupool.spec.arguments import CondaArguments

DEFAULT_CHANNELS = ["https://repo.anaconda.com/pkgs/main", "https://repo.anaconda.com/pkgs/r"]


def _one_line(text: str) -> str:
    if not text.strip() or len(text.strip().splitlines()) > 1:
        raise ValueError("must be one line. Give each package its own entry")
    refuse_credential(text)
    return text.strip()


Line = Annotated[Text, AfterValidator(_one_line)]


def package_name(entry: str) -> str:
    """Return the package's name in an entry such as `numpy>=2`, `numpy 2.*` or `conda-forge::numpy`."""
    return re.split(r"[^\w.-]", entry.rpartition("::")[2])[0].lower()


class CondaSpec(Model):
    """A conda environment: packages for the conda solver, and those that uv installs after it."""

    channels: Annotated[list[Line], OneOrMany] = Field(["conda-forge"], description="In order of priority.")
    dependencies: list[Line] = Field(description="Conda packages.")
    pip: list[Line] = Field([], description="Installed with pip afterwards.")

    if TYPE_CHECKING:

        def __init__(self, **fields: Unpack[CondaArguments]) -> None: ...

    def entries_for(self, *names: str) -> list[str]:
        """Return the dependencies that ask for any of these packages."""
        return [entry for entry in self.dependencies if package_name(entry) in names]

    def for_solver(self) -> tuple[list[str], list[str]]:
        """Return the channels and the dependencies, with the names that only conda itself knows replaced."""
        dependencies = [re.sub("^defaults::", f"{DEFAULT_CHANNELS[0]}::", entry) for entry in self.dependencies]
        # conda also searches the channel of `pytorch::pytorch` when it is not listed.
        prefixes = [entry.partition("::")[0] for entry in dependencies if "::" in entry]
        channels = []
        for name in [*self.channels, *(re.sub("/(linux-64|noarch)$", "", prefix) for prefix in prefixes)]:
            if name == "defaults":
                channels += DEFAULT_CHANNELS
            elif name.startswith("pkgs/"):
                channels.append(f"https://repo.anaconda.com/{name}")
            elif name != "nodefaults":
                channels.append(name)
        return list(dict.fromkeys(channels)), dependencies


def read_conda(value: object, requirements: Requirements) -> tuple[object, dict[str, object]]:
    """Turn a list of packages, a mapping or a file's path into a CondaSpec's fields and the environment's variables.

    Any other value stays, for pydantic to refuse. The pip part goes through `requirements`.
    """
    if isinstance(value, CondaSpec):
        value = value.to_data()
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], str) and is_file_name(value[0]):
        value = value[0]
    if not isinstance(value, str | os.PathLike):
        try:
            return _read_mapping(value, beside_definition("."), requirements)
        except BadField as problem:
            raise BadField(str(problem), "conda", *problem.place) from None
    from gpupool.spec.document import Document

    document = Document(beside_definition(value))
    try:
        if not isinstance(document.data, dict) or not isinstance(document.data.get("dependencies"), list):
            raise BadField("is not an environment.yml: it has no list of `dependencies`. A requirements.txt is `pip`")
        return _read_mapping(document.data, document.path.parent, requirements)
    except BadField as problem:
        raise SpecError(f"{document.where(problem.place)}: {describe(problem.place, str(problem))}") from None


def _read_mapping(value: object, folder: Path, requirements: Requirements) -> tuple[object, dict[str, object]]:
    if isinstance(value, list):
        value = {"dependencies": value}
    if not isinstance(value, dict) or not isinstance(value.get("dependencies"), list):
        return value, {}
    fields = {key: field for key, field in value.items() if key not in ("name", "prefix", "variables")}
    for key in fields:
        if key not in CondaSpec.model_fields and not str(key).startswith("x-"):
            raise BadField("unknown key. conda reads name, channels, dependencies, variables and prefix", key)
    if fields.get("channels") in ([], ["nodefaults"]) and not any("::" in str(each) for each in value["dependencies"]):
        raise BadField("leaves no channel to search. Add one, such as conda-forge", "channels")
    _add_pip(fields.get("pip"), folder, requirements, "pip")
    dependencies = []
    for index, entry in enumerate(value["dependencies"]):
        if isinstance(entry, dict) and list(entry) == ["pip"]:
            _add_pip(entry["pip"], folder, requirements, "dependencies", index, "pip")
            continue
        try:
            dependencies.append(_dependency(entry))
        except ValueError as problem:
            raise BadField(f"{hide_credentials(repr(entry))} {problem}", "dependencies", index) from None
    variables = value.get("variables") or {}
    if not isinstance(variables, dict):
        raise BadField("should be a mapping, with a `NAME: value` on each line", "variables")
    variables = {name: "" if text is None else text for name, text in variables.items()}
    return {**fields, "dependencies": dependencies, "pip": requirements.take_lines()}, variables


def _dependency(entry: object) -> str:
    if not isinstance(entry, str):
        raise ValueError("is not a conda package. Write it like numpy or numpy>=2,<3")
    if is_file_name(entry):
        raise ValueError("is a file's name, not a package's. Give it alone, as `conda: FILE` or `pip: FILE`")
    return _one_line(entry)


def _add_pip(entries: object, folder: Path, requirements: Requirements, *place: str | int) -> None:
    if not isinstance(entries, list | None):
        raise BadField("should be a list of requirements", *place)
    requirements.add_entries(entries or [], folder, *place)
