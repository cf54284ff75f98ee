"""Makes names that every cloud accepts from any text."""

from __future__ import annotations

import hashlib
import re


def label(text: str, length: int = 24) -> str:
    """Make text legal as a host name, a GCP name and a label. Text that has to change gets a hash, to stay distinct."""
    if len(text) <= length and re.fullmatch(r"[a-z]([a-z0-9-]*[a-z0-9])?", text):
        return text
    hyphenated = re.sub(r"[^a-z0-9]+", "-", text.lower())
    stem = re.sub(r"^[^a-z]+", "", hyphenated)[: length - 7].rstrip("-")
    return f"{stem or 'x'}-{hashlib.sha256(text.encode()).hexdigest()[:6]}"


def label_value(text: str) -> str:
    """Make text legal as a GCP label's value, which may also be empty or start with a digit."""
    return text if re.fullmatch(r"[a-z0-9_-]{0,63}", text) else label(text, 63)


def node_name(pool: str, which: int | str) -> str:
    """Name a node by its index, or on an ssh pool by address, so that removing one host renames no other."""
    if isinstance(which, str):
        which = re.sub(r"[^a-z0-9]+", "-", which.rpartition("@")[2].lower()).strip("-")
    return f"{label(pool)}-{which}"
