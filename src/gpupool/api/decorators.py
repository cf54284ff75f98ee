"""The decorators that let a function run on a pool.

Nodes import this module too, so the client's parts load on first use.
"""

from __future__ import annotations

import copy
import functools
import os
import types
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, TypeVar, overload

from gpupool.protocol.request import JobKind
from gpupool.runner.options import JobOptions, Options, explains_options, with_gpus

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

    from gpupool.runner.jobs.job import Job
    from gpupool.runner.runner import Runner

P = ParamSpec("P")
R = TypeVar("R")
Out = TypeVar("Out")
_FunctionOrGpus = Callable[..., object] | int | None


class Remote(Generic[P, R, Out]):
    """A decorated function, with the methods that run it on a pool.

    Attributes:
        local: The undecorated function, which runs in this process.
    """

    # The function takes P and returns R. Its job returns Out.
    kind: JobKind

    def __init__(self, function: Callable[P, R], options: Options) -> None:
        functools.update_wrapper(self, function, updated=())
        self.local = function
        self._options = options

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.local(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None:
            return self
        return type(self)(types.MethodType(self.local, instance), self._options)

    def __copy__(self) -> Self:
        return self.options()

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        # The options are never changed, and a stack among them is not to be copied.
        return type(self)(copy.deepcopy(self.local, memo), self._options)

    def __getstate__(self) -> dict[str, object]:
        """Pickle it for another process of the caller's, which finds a stack by its name."""
        stack = self._options.stack
        if stack is not None and not isinstance(stack, str | os.PathLike):
            from gpupool.runner.runner import Runner

            stack = stack.inventory.name if isinstance(stack, Runner) else stack.name
        return {**vars(self), "_options": self._options.but(stack=stack)}

    def _reduce_for_job(self) -> tuple[type, tuple[Callable[P, R], Options]]:
        """Pickle it as part of a call. A node cannot reach the caller's stacks, files or secrets."""
        return type(self), (self.local, Options(gpus=self._options.gpus, nodes=self._options.nodes))

    @explains_options
    def options(self, **changes: Unpack[JobOptions]) -> Self:
        """Return the same function with these options changed."""
        return type(self)(self.local, self._options.but(**changes))

    def distributed(self, /, *args: P.args, **kwargs: P.kwargs) -> Out:
        """Run the function as a job, show its output, and return its result. Ctrl-C cancels it."""
        job = self._runner().submit(self.kind, (self.local, args, kwargs), self._options, detached=False)
        return job.attend()

    def submit(self, /, *args: P.args, **kwargs: P.kwargs) -> Job[Out]:
        """Queue the function as a job and return at once. The job goes on if this process ends."""
        return self._runner().submit(self.kind, (self.local, args, kwargs), self._options, detached=True)

    def map(self, /, *iterables: Iterable[object], return_exceptions: bool = False, **kwargs: object) -> list[Out]:
        """Run one job for each item, and return the results in order.

        With the option `reuse=True`, each slot has one job, and one process for all its items. Globals and caches then
        last from item to item, and `timeout` and `retries` apply to each item.

        Args:
            iterables: One for each positional argument, all of the same length.
            return_exceptions: Put a failed call's error in the list. Otherwise an error is raised, and its `.results`
                has the other calls' results.
            kwargs: Passed to every call.
        """
        calls = [(self.local, args, kwargs) for args in zip(*iterables, strict=True)]
        if not calls:
            return []
        runner = self._runner(may_reuse=self.kind is JobKind.FUNCTION)
        return runner.map(self.kind, self.local, calls, self._options, return_exceptions)

    def _runner(self, may_reuse: bool = False) -> Runner:
        from gpupool.api.targets import runner_for

        # Before a temporary stack is made for it.
        if not may_reuse:
            self._options.refuse_reuse()
        return runner_for(self.kind, self._options, is_function=True)


class Distributed(Remote[P, R, list[R]]):
    """What `distributed` makes. Its job returns a list, with one result for each rank."""

    kind = JobKind.DISTRIBUTED


class RayLaunch(Remote[P, R, R]):
    """What `ray_launch` makes. Its job returns the driver's result."""

    kind = JobKind.RAY


class Function(Remote[P, R, R]):
    """What `function` makes. A plain call runs it on a pool, except inside a job."""

    kind = JobKind.FUNCTION

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        if "GPUPOOL_JOB_ID" in os.environ:
            return self.local(*args, **kwargs)
        return self.distributed(*args, **kwargs)


def _decorate(wrapper: type[Remote[Any, Any, Any]], first: _FunctionOrGpus, options: JobOptions) -> object:
    """Serve both `@decorator` and `@decorator(...)`. `first` is the function, or else the number of GPUs."""
    if callable(first):
        return wrapper(first, Options().but(**options))
    checked = with_gpus(first, options)
    return lambda function: wrapper(function, checked)


@overload
def distributed(function: Callable[P, R], /, **options: Unpack[JobOptions]) -> Distributed[P, R]: ...
@overload
def distributed(
    gpus: int | None = None, /, **options: Unpack[JobOptions]
) -> Callable[[Callable[P, R]], Distributed[P, R]]: ...
@explains_options
def distributed(function_or_gpus: _FunctionOrGpus = None, /, **options: Unpack[JobOptions]) -> object:
    """Decorate a function that runs once on each GPU, under torch's elastic agent.

    `f.distributed(...)` runs it on a pool and returns a list with each rank's result. A plain call runs it here.
    `@distributed(8)` is short for `@distributed(gpus=8)`.
    """
    return _decorate(Distributed, function_or_gpus, options)


@overload
def ray_launch(function: Callable[P, R], /, **options: Unpack[JobOptions]) -> RayLaunch[P, R]: ...
@overload
def ray_launch(
    gpus: int | None = None, /, **options: Unpack[JobOptions]
) -> Callable[[Callable[P, R]], RayLaunch[P, R]]: ...
@explains_options
def ray_launch(function_or_gpus: _FunctionOrGpus = None, /, **options: Unpack[JobOptions]) -> object:
    """Decorate a function that runs once, as the driver of a Ray cluster of its own.

    `f.distributed(...)` runs it on a pool and returns its result. A plain call runs it here.
    """
    return _decorate(RayLaunch, function_or_gpus, options)


@overload
def function(function: Callable[P, R], /, **options: Unpack[JobOptions]) -> Function[P, R]: ...
@overload
def function(
    gpus: int | None = None, /, **options: Unpack[JobOptions]
) -> Callable[[Callable[P, R]], Function[P, R]]: ...
@explains_options
def function(function_or_gpus: _FunctionOrGpus = None, /, **options: Unpack[JobOptions]) -> object:
    """Decorate a function that runs in one process on a pool.

    A plain call runs it there and returns its result. `f.local(...)` runs it here.
    """
    return _decorate(Function, function_or_gpus, options)
