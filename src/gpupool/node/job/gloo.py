"""Keeps gloo from hanging a rank that has left its process group.

A DDP model that is the last to hold a gloo group joins the group's threads with the GIL held, while one of them waits
for the GIL to free the last all-reduce. So the groups that were left last are held here.
"""

from __future__ import annotations

import collections
import functools

import torch.distributed as dist

from gpupool.node.compat import torch as torch_compat

_destroy = dist.destroy_process_group
_left: collections.deque[dist.ProcessGroup] = collections.deque(maxlen=8)


@functools.wraps(_destroy)
def destroy_process_group(group: dist.ProcessGroup | None = None) -> None:
    """Leave a process group as torch does, and keep its object alive."""
    before = torch_compat.cpu_process_groups()
    _destroy(group)
    after = torch_compat.cpu_process_groups()
    # Reversed, so that the default group is the last to be dropped.
    _left.extend(each for each in reversed(before) if each not in after)


def patch_torch() -> None:
    """Make the user's own call of `torch.distributed.destroy_process_group` safe."""
    dist.destroy_process_group = destroy_process_group
    dist.distributed_c10d.destroy_process_group = destroy_process_group
