"""What came of one run of the engine, read from its events."""

from __future__ import annotations

import logging
import re
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from gpupool.clouds.location import Location
from gpupool.protocol.inventory import Inventory
from gpupool.stack.engine.state import NODE_TYPES, name_in
from gpupool.util.terminal import say

if TYPE_CHECKING:
    from pulumi.automation import DiagnosticEvent, EngineEvent

log = logging.getLogger(__name__)

# What Pulumi puts before an error that one of gpupool's own providers has raised for the user to read.
_OWN_TRACEBACK = re.compile(r"(?sm)Traceback \(most recent call last\):.*^gpupool\.[\w.]+: ")


@dataclass
class ResourceStep:
    """One change to one resource, made or planned."""

    op: str
    """Pulumi's word for it, such as `create` or `delete-replaced`."""
    type: str
    name: str

    @property
    def is_node(self) -> bool:
        """Whether the resource is a node."""
        return self.type in NODE_TYPES

    @property
    def node(self) -> str:
        """The node's name, if the resource is one."""
        return self.name.rpartition(".")[2]


@dataclass
class Outcome:
    """The result of a preview or an update: its steps, and its errors if it failed."""

    ok: bool = False
    locked: bool = False
    """Whether it failed because another update holds the stack's lock."""
    steps: list[ResourceStep] = field(default_factory=list)
    errors: dict[str, str] = field(default_factory=dict)
    """The errors of single resources, by resource name."""
    said: list[str] = field(default_factory=list)
    """The other errors of the engine and the program."""
    remarks: list[str] = field(default_factory=list)
    """What gpupool's own program and providers told the user."""
    locations: dict[str, Location] = field(default_factory=dict)
    """Where each group was placed, by group name."""
    inventory: Inventory | None = None
    """What the stack's would be, without its keys, if all of that is known."""
    shows_progress: bool = False
    """Whether the user is told of each machine as work on it starts."""

    @property
    def text(self) -> str:
        """Why it failed, for the user."""
        lines = [f"{name}: {error}" for name, error in self.errors.items()]
        return "\n".join(lines or self.said[-20:])

    def record(self, event: EngineEvent) -> None:
        """Take in one of the engine's events."""
        if event.resource_pre_event:
            step = event.resource_pre_event.metadata
            self._record_step(ResourceStep(step.op.value, step.type, name_in(step.urn)))
        elif event.diagnostic_event:
            self._record_diagnostic(event.diagnostic_event)

    def _record_step(self, step: ResourceStep) -> None:
        if step.op in ("same", "refresh", "read") or step.type.startswith("pulumi:"):
            return
        log.debug("Step: %s %s %s", step.op, step.type, step.name)
        self.steps.append(step)
        is_machine = step.is_node and "dynamic" not in step.type
        # A replacement also comes as a creation and a deletion.
        if self.shows_progress and is_machine and step.op != "replace":
            say(f"{'Removing' if 'delete' in step.op else 'Setting up'} {step.node}")

    def _record_diagnostic(self, diagnostic: DiagnosticEvent) -> None:
        # These are the engine's marks for colours.
        message = re.sub(r"<\{%.*?%\}>", "", diagnostic.message).strip()
        if diagnostic.severity == "error" and diagnostic.urn and "pulumi:pulumi:Stack::" not in diagnostic.urn:
            self.errors[name_in(diagnostic.urn)] = " ".join(_OWN_TRACEBACK.sub("", message).split())
        elif message.startswith("gpupool: "):
            remark = message.removeprefix("gpupool: ")
            self.remarks.append(remark)
            say(remark)
        elif diagnostic.severity in ("error", "info#err"):
            self.said.append(message)
