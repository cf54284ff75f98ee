"""What came of one run of the engine, read from its events."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, field
from typing import Any

from gpupool.clouds.contract import Landing
from gpupool.stack.state import NODE_TYPES, name_in
from gpupool.terminal import say


@dataclass
class Step:
    op: str
    type: str
    name: str

    @property
    def is_node(self) -> bool:
        return self.type in NODE_TYPES

    @property
    def node(self) -> str:
        return self.name.rpartition(".")[2]


@dataclass
class Outcome:
    ok: bool = False
    steps: list[Step] = field(default_factory=list)
    errors: dict[str, str] = field(default_factory=dict)
    """By resource name."""
    said: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    """What gpupool's own program and providers told the user."""
    landings: dict[str, Landing] = field(default_factory=dict)
    """By group name."""

    @property
    def text(self) -> str:
        return "\n".join([f"{name}: {error}" for name, error in self.errors.items()] or self.said[-20:])

    def take(self, line: str, progress: bool) -> None:
        try:
            event = json.loads(line)
        except ValueError:
            event = None
        if not isinstance(event, dict):
            self.said.append(line.rstrip())
        elif step := event.get("resourcePreEvent", {}).get("metadata"):
            self._take_step(Step(step["op"], step["type"], name_in(step["urn"])), progress)
        elif diagnostic := event.get("diagnosticEvent"):
            self._take_diagnostic(diagnostic)

    def _take_step(self, step: Step, progress: bool) -> None:
        if step.op in ("same", "refresh", "read") or step.type.startswith("pulumi:"):
            return
        self.steps.append(step)
        if progress and step.is_node and "dynamic" not in step.type and step.op != "replace":
            say(f"{'Removing' if 'delete' in step.op else 'Setting up'} {step.node}")

    def _take_diagnostic(self, diagnostic: dict[str, Any]) -> None:
        message, urn = re.sub(r"<\{%.*?%\}>", "", diagnostic["message"]).strip(), diagnostic.get("urn")
        if diagnostic["severity"] == "error" and urn and "pulumi:pulumi:Stack::" not in urn:
            self.errors[name_in(urn)] = " ".join(message.split())
        elif message.startswith("gpupool: "):
            self.remarks.append(message.removeprefix("gpupool: "))
            say(self.remarks[-1])
        elif diagnostic["severity"] in ("error", "info#err"):
            self.said.append(message)
