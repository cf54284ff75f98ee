"""The JSON Schema of definitions as people write them, short forms included."""

from __future__ import annotations

from typing import Any

from gpupool.spec import ClusterSpec, ImageSpec

Schema = dict[str, Any]
"""A JSON Schema, or a part of one."""
_SCALAR = {"type": ["string", "number", "boolean"]}
# Fields that also take a path or a name, and those that YAML reads as numbers.
_OR_TEXT = ("image", "conda")
_VERSIONS = ("ubuntu", "python", "driver")


def _loosened(name: str, field: Schema) -> Schema:
    """Widen a field's schema, which pydantic makes for the checked value, to what may be written."""
    forms = [form for form in field.get("anyOf", [field]) if form.get("type") != "null"]
    forms = [{key: value for key, value in form.items() if key not in ("description", "default")} for form in forms]
    if name in _OR_TEXT or any(form.get("type") == "array" for form in forms):
        forms.append({"type": ["string", "array"] if name == "conda" else "string"})
    if name in _VERSIONS or (name == "version" and forms[0].get("type") == "string"):
        forms.append({"type": "number"})
    if name in ("env", "tags"):
        forms = [{"type": "object", "additionalProperties": _SCALAR}]
    if name == "dependencies":
        forms = [{"type": "array"}]
    return {"description": field["description"], **(forms[0] if len(forms) == 1 else {"anyOf": forms})}


def json_schema(image: bool = False) -> Schema:
    """Return the JSON Schema of a cluster's definition, or with `image` that of an image's."""
    schema = (ImageSpec if image else ClusterSpec).model_json_schema()
    for model in (schema, *schema["$defs"].values()):
        model["properties"] = {name: _loosened(name, field) for name, field in model["properties"].items()}
        model["description"] = model["description"].partition("\n")[0]
        model["patternProperties"] = {"^x-": {}}
    # An environment.yml may be pasted in whole.
    pasted = {"name": {"type": "string"}, "prefix": {"type": "string"}, "variables": {"type": "object"}}
    schema["$defs"]["CondaSpec"]["properties"] |= pasted
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}
