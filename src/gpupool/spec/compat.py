"""What we use of pydantic beyond its public interface: its metaclass, and the wording of its messages."""

from __future__ import annotations

import re

from pydantic._internal._model_construction import ModelMetaclass

__all__ = ["ModelMetaclass", "as_predicate"]


def as_predicate(message: str) -> str:
    """Reword pydantic's "Input should be ..." so that it can follow the value that it is about."""
    message = re.sub(r"^(Input|List|String|Dictionary) ", "", message)
    return message.replace(" after validation", "").split(", unable to")[0]
