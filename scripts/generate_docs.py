"""Writes docs/api.md, the reference in docs/definitions.md, the JSON Schemas, and the picture of a plan."""

import html
import json
from pathlib import Path

from gpupool import Stack
from gpupool.spec import ClusterSpec, CondaSpec, CudaSpec, ImageSpec, PoolSpec
from gpupool.spec.schema import json_schema
from gpupool.util.units import show_duration

ROOT = Path(__file__).parents[1]
MARKER = "<!-- scripts/generate_docs.py writes the rest of this page. -->\n"
SECTIONS = {"Cluster": ClusterSpec, "Pool": PoolSpec, "Image": ImageSpec, "`cuda`": CudaSpec, "`conda`": CondaSpec}


def default_of(name, field):
    """A field's default, as one would write it in YAML."""
    if field.is_required():
        return "required"
    if name in ("ttl", "storage_expiry", "release_after"):
        return f"`{show_duration(field.default)}`"
    if name == "disk":
        return f"`{field.default}GB`"
    if field.default in (None, [], {}):
        return ""
    unquoted = json.dumps(field.default).replace('"', "")
    return f"`{unquoted}`"


def reference():
    """A table of keys for each model."""
    lines = []
    for title, model in SECTIONS.items():
        lines += ["", f"## {title}", "", "| Key | Default | Meaning |", "|---|---|---|"]
        lines += [
            f"| `{name}` | {default_of(name, each)} | {each.description} |" for name, each in model.model_fields.items()
        ]
    return "\n".join(lines) + "\n"


def picture():
    """What `gpupool plan` prints for a ready stack, as SVG."""
    shown = str(Stack(ROOT / "stacks" / "aws-h100.yaml").plan(offline=True))
    lines = ["$ gpupool plan stacks/aws-h100.yaml --offline", *shown.split("\n")]
    width = 8 * max(map(len, lines)) + 32
    height = 19 * len(lines) + 24
    texts = [
        f'<text x="16" y="{26 + 19 * row}" xml:space="preserve">{html.escape(line)}</text>'
        for row, line in enumerate(lines)
    ]
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" font-family="monospace" '
        'font-size="13" fill="#e6edf3">\n<rect width="100%" height="100%" rx="8" fill="#161b22"/>\n'
        + "\n".join(texts)
        + "\n</svg>\n"
    )


def files():
    """The text of each generated file but docs/api.md, which needs torch and Pulumi, by its path."""
    page = ROOT / "docs" / "definitions.md"
    return {
        page: page.read_text().partition(MARKER)[0] + MARKER + reference(),
        ROOT / "docs" / "cluster.schema.json": json.dumps(json_schema(), indent=1) + "\n",
        ROOT / "docs" / "image.schema.json": json.dumps(json_schema(image=True), indent=1) + "\n",
        ROOT / "docs" / "plan.svg": picture(),
    }


if __name__ == "__main__":
    import api_reference

    for path, text in files().items():
        path.write_text(text)
    (ROOT / "docs" / "api.md").write_text(api_reference.page())
