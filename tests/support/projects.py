"""Pulumi projects as an earlier release wrote them."""

from ruamel.yaml import YAML

from gpupool.stack.engine.project import PulumiProject

OLD = "name: team  # ours\nruntime: python\n\n# The program\nmain: stacks/\n"
PIP = {"name": "python", "options": {"toolchain": "pip"}}


def write_project(folder, text, encoding="utf-8"):
    (folder / "stacks").mkdir(parents=True)
    (folder / "stacks" / "__main__.py").write_text("import gpupool")
    (folder / "Pulumi.yaml").write_bytes(text.encode(encoding))
    return PulumiProject(folder)


def runtime_of(folder):
    return YAML(typ="safe").load(folder / "Pulumi.yaml")["runtime"]
