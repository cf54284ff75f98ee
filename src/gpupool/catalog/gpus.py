"""NVIDIA's cards, and the ways people spell them."""

from __future__ import annotations

import re

from gpupool.errors import suggest

CAPABILITIES: dict[str, float | None] = {
    "p4": 6.1,
    "p100": 6.0,
    "v100": 7.0,
    "t4": 7.5,
    "t4g": 7.5,
    "a10g": 8.6,
    "a100-40gb": 8.0,
    "a100-80gb": 8.0,
    "l4": 8.9,
    "l40s": 8.9,
    "h100": 9.0,
    "h200": 9.0,
    "b200": 10.0,
    "b300": 10.3,
    "rtx-pro-4500": 12.0,
    "rtx-pro-6000": 12.0,
    "rubin": None,
}
KINDS = [*CAPABILITIES, "a100"]
_BY_SPELLING = {**{kind.replace("-", ""): kind for kind in KINDS}, "a10": "a10g"}


def canonical_gpu(spelling: str) -> str:
    """Our name for a GPU, however it is spelled. `a100` stands for both of its sizes. Raises ValueError."""
    text = str(getattr(spelling, "value", spelling)).lower()
    text = re.sub(r"nvidia|tesla|server|pcie|sxm\d?|hbm3e?|[\s_-]", "", text).replace("gib", "gb")
    for candidate in (text, f"{text}b", re.sub(r"(16|24|32|48|80|96|141|180)gb?$", "", text)):
        if candidate in _BY_SPELLING and (candidate != "a100" or text == "a100"):
            return _BY_SPELLING[candidate]
    raise ValueError(f"is not a known GPU. {suggest(text, KINDS)}")


def known_gpu(spelling: str | None) -> str | None:
    """Our name for a GPU that a cluster has named in its own way, if we have one."""
    try:
        return canonical_gpu(spelling) if spelling else None
    except ValueError:
        return None


def is_kind(gpu: str | None, kind: str) -> bool:
    """Whether a GPU is of a kind, which may leave out its size, as `a100` does."""
    return gpu is not None and (gpu == kind or gpu.startswith(f"{kind}-"))


def capability(gpu: str | None) -> float | None:
    """A GPU's compute capability. None is unknown."""
    return next((value for name, value in CAPABILITIES.items() if gpu and is_kind(name, gpu)), None)
