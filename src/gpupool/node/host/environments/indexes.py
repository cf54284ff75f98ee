"""Turns package indexes' settings into uv's variables. uv reads none of pip's files or variables itself."""

from __future__ import annotations

import configparser
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from urllib.parse import unquote

from gpupool.errors import SpecError
from gpupool.protocol.recipe import Recipe

# Each of pip's settings, uv's variable for it, and what separates that variable's items.
_SETTINGS = {
    "index-url": ("UV_INDEX_URL", " "),
    "extra-index-url": ("UV_EXTRA_INDEX_URL", " "),
    "find-links": ("UV_FIND_LINKS", ","),
    "trusted-host": ("UV_INSECURE_HOST", " "),
    "no-index": ("UV_NO_INDEX", " "),
}


def config_folders() -> list[Path]:
    """Where tools keep their settings, the machine's before the user's."""
    shared = (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(os.pathsep)
    return [*map(Path, shared), Path("/etc"), Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")]


def _pip_files() -> list[Path]:
    """pip's configuration files, in its order: a later one overrides."""
    named = os.environ.get("PIP_CONFIG_FILE", "")
    if named == os.devnull:
        return []
    *shared, etc, own = config_folders()
    apple = "Library/Application Support/pip"
    machine = [*(folder / "pip" for folder in shared), etc, Path("/", apple)]
    user = [] if os.path.isfile(named) else [Path.home() / ".pip", own / "pip", Path.home() / apple]
    files = [folder / "pip.conf" for folder in [*machine, *user, Path(sys.prefix)]]
    return [*files, Path(named)] if named else files


def _pip_variable(key: str) -> str:
    return "PIP_" + key.upper().replace("-", "_")


def _for_uv(settings: dict[str, str]) -> dict[str, str]:
    return {
        variable: separator.join(settings[key].split())
        for key, (variable, separator) in _SETTINGS.items()
        if settings.get(key, "").strip()
    }


def from_pip_variables() -> dict[str, str]:
    """The settings in pip's environment variables, as uv's."""
    return _for_uv({key: os.environ.get(_pip_variable(key), "") for key in _SETTINGS})


def from_pip_files() -> dict[str, str]:
    """The settings in pip's configuration files, as uv's variables."""
    sections: dict[str, dict[str, str]] = {"global": {}, "install": {}}
    for path in _pip_files():
        parser = configparser.RawConfigParser()
        try:
            parser.read(path, encoding="utf-8-sig")
        except (configparser.Error, UnicodeError):
            # The error's own text quotes the line, which may hold a password.
            raise SpecError(f"{path} is not a valid pip.conf. `pip config list` says where: mend it.") from None
        for name in sections.keys() & parser.sections():
            for key, value in parser.items(name):
                sections[name][key.replace("_", "-").removeprefix("--")] = value
    return _for_uv(sections["global"] | sections["install"])


def is_on(value: str | None) -> bool:
    """Whether pip would read this setting as true."""
    return (value or "").lower() in ("1", "true", "yes", "on", "y", "t")


def local_path(location: str) -> Path | None:
    """The folder that an index or a find-links is, if it is no server."""
    if location.startswith("file://"):
        return Path(unquote(location.removeprefix("file://")))
    return None if "://" in location else Path(location).expanduser()


def for_build(recipe: Recipe, secrets: dict[str, str], say: Callable[[str], None]) -> dict[str, str]:
    """A build's variables on this node. The caller's settings go before the node's own."""
    own = from_pip_files() | from_pip_variables()
    for settings in config_folders():
        path = settings / "uv" / "uv.toml"
        if path.is_file() and re.search(rb"(?m)^\s*(index-url|default)\b", path.read_bytes()):
            # A variable would override the index that uv's own file names.
            own.pop("UV_INDEX_URL", None)
    own |= {name: os.environ[name] for name in [*own, "UV_NO_INDEX", "UV_FIND_LINKS"] if name in os.environ}
    if any(line.startswith("--index-url ") for line in recipe["requirements"]):
        own = {name: value for name, value in own.items() if not name.endswith("INDEX_URL")}
    variables = own | recipe.get("indexes", {}) | secrets
    # pip passes over a folder that is not there, and uv would fail.
    for name, separator in (_SETTINGS["extra-index-url"], _SETTINGS["find-links"]):
        kept = []
        for location in filter(None, variables.pop(name, "").split(separator)):
            folder = local_path(location)
            if folder and not folder.exists():
                say(f"The folder of packages {folder} is not on this node, and is passed over.")
            else:
                kept.append(location)
        if kept:
            variables[name] = separator.join(kept)
    return variables


def for_pip(variables: dict[str, str]) -> dict[str, str]:
    """The same settings for pip, which fetches uv."""
    return {
        _pip_variable(key): variables[variable].replace(separator, " ")
        for key, (variable, separator) in _SETTINGS.items()
        if variable in variables
    }
