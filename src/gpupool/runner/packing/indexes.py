"""Turns the caller's index settings, from pip's and uv's files and variables, into uv's variables for a node."""

from __future__ import annotations

import logging
import netrc
import os
import re
from pathlib import Path
from urllib.parse import quote, urlsplit

from packaging.utils import parse_sdist_filename, parse_wheel_filename

from gpupool.node.host.environments.indexes import config_folders, from_pip_files, from_pip_variables, local_path
from gpupool.protocol.recipe import Recipe
from gpupool.runner.packing.project import project_root
from gpupool.spec.locations import is_small, sent_url
from gpupool.spec.project import TomlTable, parse_toml

log = logging.getLogger(__name__)

_UV_VARIABLES = r"UV_((DEFAULT_|EXTRA_)?INDEX.*|FIND_LINKS|NO_INDEX|INSECURE_HOST)"
_URL = r"https?://[^\s,]+"


def _uv_tables() -> list[tuple[Path, TomlTable]]:
    """Return uv's settings, each with the folder of its file. A later one overrides."""
    root = project_root()
    own = root / "uv.toml" if (root / "uv.toml").is_file() else root / "pyproject.toml"
    files = [*(folder / "uv" / "uv.toml" for folder in config_folders()), own]
    if named := os.environ.get("UV_CONFIG_FILE"):
        files = [Path(named)]
    tables = []
    for path in files:
        if path.is_file() and not os.environ.get("UV_NO_CONFIG"):
            table = parse_toml(path.read_text("utf-8-sig", "replace"), str(path))
            if path.name == "pyproject.toml":
                table = table.get("tool", {}).get("uv", {})
            tables += [(path.parent, table), (path.parent, table.get("pip", {}))]
    return tables


def _from_uv_files(with_explicit: bool) -> dict[str, str]:
    variables = {}
    for folder, table in _uv_tables():
        for key in ("index-url", "extra-index-url", "index-strategy", "no-index"):
            if key in table:
                value = " ".join(table[key]) if isinstance(table[key], list) else str(table[key])
                variables["UV_" + key.upper().replace("-", "_")] = value
        if links := table.get("find-links"):
            variables["UV_FIND_LINKS"] = ",".join(link if "://" in link else str(folder / link) for link in links)
        for index in reversed(table.get("index", [])):
            # The node chooses its own build of torch, so an index that only chooses one stays here.
            if "download.pytorch.org" in index["url"] or (index.get("explicit") and not with_explicit):
                continue
            named = f"{index['name']}={index['url']}" if "name" in index else index["url"]
            if index.get("default"):
                variables["UV_DEFAULT_INDEX"] = named
            elif "://" in named:
                variables["UV_INDEX"] = f"{named} {variables.get('UV_INDEX', '')}".strip()
    return variables


def _with_login(text: str) -> str:
    """Return the URL with the login that the caller's .netrc has for its host by name."""
    url = urlsplit(text)
    try:
        login = netrc.netrc(os.environ.get("NETRC")).hosts.get(url.hostname or "")
    except FileNotFoundError:
        return text
    except (OSError, netrc.NetrcParseError) as error:
        # pip and uv also go on without it. The error's text may quote a password.
        log.warning("Going on without .netrc, after a %s", type(error).__name__)
        return text
    if not login or url.username:
        return text
    user = quote(login[0], safe="")
    password = quote(login[2] or "", safe="")
    return url._replace(netloc=f"{user}:{password}@{url.netloc}").geturl()


def _named_by(recipe: Recipe, option: str) -> list[str]:
    return [line.split()[1] for line in recipe["requirements"] if line.startswith(f"{option} ")]


def index_settings(recipe: Recipe) -> dict[str, str]:
    """Return the variables that point uv on a node at the caller's indexes.

    Variables go before files and, as with pip, the index that the requirements name goes before both.
    An index that uv keeps for some packages counts only for a mirror, which has those packages.
    """
    variables = from_pip_files() | _from_uv_files(with_explicit=recipe.get("exact", False))
    exported = from_pip_variables()
    exported |= {name: value for name, value in os.environ.items() if re.fullmatch(_UV_VARIABLES, name) and value}
    if "UV_INDEX_URL" in exported:
        variables.pop("UV_DEFAULT_INDEX", None)
    variables |= exported
    for own in _named_by(recipe, "--index-url"):
        # Extra indexes that are exported stay: without them, private names would be looked up on this one.
        replaced = {"UV_INDEX_URL", "UV_DEFAULT_INDEX"} | ({"UV_EXTRA_INDEX_URL", "UV_INDEX"} - exported.keys())
        for name in replaced & variables.keys():
            # So does one for the same server, which is how a login is given for it.
            if urlsplit(own).netloc not in re.findall(r"@([^/\s]+)", variables[name]):
                del variables[name]
        if _with_login(own) != own:
            variables["UV_INDEX_URL"] = own
    for extra in _named_by(recipe, "--extra-index-url"):
        if _with_login(extra) != extra:
            variables["UV_EXTRA_INDEX_URL"] = f"{variables.get('UV_EXTRA_INDEX_URL', '')} {extra}".strip()
    return {name: re.sub(_URL, lambda url: _with_login(url[0]), value) for name, value in variables.items()}


def may_hold_credential(name: str, value: str) -> bool:
    """Whether a setting may hold a credential, and so must not be stored.

    Some services put their token in the URL's path, so a long word there that is not plain counts too.
    """
    if name.endswith(("_USERNAME", "_PASSWORD")):
        return True
    for url in map(urlsplit, re.findall(_URL, value)):
        words = re.findall(r"[\w=-]{12,}", url.path)
        if "@" in url.netloc or url.query or any(re.search("[A-Z0-9]", word) for word in words):
            return True
    return False


def local_wheels(settings: dict[str, str], pins: list[str] | None) -> list[str]:
    """Return requirement lines that send the caller's small find-links folders, which this takes out of `settings`.

    With the `pins` of a mirror, only a folder that has one of those packages is sent.
    """
    lines = []
    kept = []
    for location in filter(None, settings.pop("UV_FIND_LINKS", "").split(",")):
        folder = local_path(location)
        files = list(folder.iterdir()) if folder and folder.is_dir() else []
        wanted = pins is None or any(_pin_of(file) in pins for file in files)
        if folder and files and wanted and is_small(files):
            lines.append(f"--find-links {sent_url(folder)}")
        else:
            kept.append(location)
    if kept:
        settings["UV_FIND_LINKS"] = ",".join(kept)
    return lines


def _pin_of(archive: Path) -> str | None:
    """Return `name==version`, or None for a file that is not named like a package."""
    parse = parse_wheel_filename if archive.suffix == ".whl" else parse_sdist_filename
    try:
        name, version, *_ = parse(archive.name)
    except ValueError:
        return None
    return f"{name}=={version}"
