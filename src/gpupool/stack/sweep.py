"""Decides which of the stacks in the clouds are left over, and can go with nothing lost."""

from __future__ import annotations

import logging

from gpupool.clouds.registry import unregister
from gpupool.errors import CouldNotLook
from gpupool.stack.accounts import remove
from gpupool.stack.engine.project import TEMPORARY, folder_served_by
from gpupool.stack.known import find_state
from gpupool.stack.tagged import TaggedStack
from gpupool.util.home import home
from gpupool.util.terminal import say

log = logging.getLogger(__name__)


def why_spared(stack: TaggedStack, named: bool) -> str | None:
    """Why a stack must stay, or None if it is left over.

    `named` says that the user gave its id, which takes it as their own, as after a move to another machine.
    """
    if not (stack.is_ours or named):
        return "someone else's, or made on another machine"
    try:
        held = find_state(stack.id)
    except CouldNotLook as error:
        if not named:
            return f"perhaps live. {error}"
        log.info("Judging %s without its state: %s", stack.id, error)
        held = None
    if held and (stack.running or not held.engine.stack.startswith(TEMPORARY)):
        folder = folder_served_by(held.engine.project.folder)
        if folder.is_dir() and not folder.is_relative_to(home()):
            return f"live: `gpupool down {held.engine.stack}` in {folder} removes it"
        return f"live: `gpupool down {stack.id}` removes it"
    if holds := _work_or_results(stack):
        return f"{holds}. See `gpupool down {stack.id}`"
    return None


def _work_or_results(stack: TaggedStack) -> str | None:
    """What the stack itself shows to be at stake, whatever this machine knows of it."""
    if any(each.kind == "instance" and not each.started for each in stack.found):
        return "it has a stopped node, whose disk may hold results"
    if {each.cloud for each in stack.running} - stack.inventory.storage.keys():
        return "it has running nodes, and no bucket that would tell whether they are at work"
    return stack.results_at_stake()


def remove_left_over(stacks: list[TaggedStack], named: bool, whole: bool) -> None:
    """Remove those that are still left over, since the user may have taken long to agree.

    `whole` says that all regions were searched, so that nothing else can be left of them.
    """
    for stack in stacks:
        if spared := why_spared(stack, named):
            say(f"{stack.name} ({stack.id}) stays after all: {spared}.")
            continue
        remove(stack.found)
        if whole:
            unregister(stack.id)
        say(f"Removed {stack.name} ({stack.id}).")
