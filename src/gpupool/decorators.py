"""Functions that can run on a pool. Nodes import this too, so the client's parts load on first use."""

from __future__ import annotations

import copy
import functools
import os
import types
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, TypeVar, overload

from gpupool.options import Options

if TYPE_CHECKING:
    from gpupool.runner import Job, Runner

P = ParamSpec("P")
R = TypeVar("R")
Out = TypeVar("Out")
Self = TypeVar("Self", bound="Remote[Any, Any, Any]")


class Remote(Generic[P, R, Out]):
    """A function that returns R, whose job returns Out."""

    kind: str

    def __init__(self, function: Callable[P, R], options: Options) -> None:
        functools.update_wrapper(self, function, updated=())
        self.local = function
        self._options = options

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.local(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else type(self)(types.MethodType(self.local, instance), self._options)

    def __copy__(self: Self) -> Self:
        return self.options()

    def __deepcopy__(self: Self, memo: dict[int, object]) -> Self:
        # The options are never changed, and a stack among them is not to be copied.
        return type(self)(copy.deepcopy(self.local, memo), self._options)

    def __getstate__(self) -> dict[str, Any]:
        """For another process of the caller's, which finds a stack by its name."""
        stack = self._options.stack
        name = getattr(getattr(stack, "inventory", None), "name", None) or getattr(stack, "name", stack)
        return {**vars(self), "_options": self._options.but(stack=stack if isinstance(stack, os.PathLike) else name)}

    def _reduce_for_job(self) -> tuple[type, tuple[Callable[P, R], Options]]:
        """How it travels with a call. A node cannot reach the caller's stacks, files or secrets."""
        return type(self), (self.local, Options(gpus=self._options.gpus, nodes=self._options.nodes))

    def options(self: Self, **changes: Any) -> Self:
        """The same function with other options."""
        return type(self)(self.local, self._options.but(**changes))

    def distributed(self, /, *args: P.args, **kwargs: P.kwargs) -> Out:
        """Run it, showing its output. Ctrl-C cancels it."""
        job = self._runner().submit(self.kind, (self.local, args, kwargs), self._options, detached=False)
        return job.attend()

    def submit(self, /, *args: P.args, **kwargs: P.kwargs) -> Job[Out]:
        """Start it and return at once. It goes on if this process ends."""
        return self._runner().submit(self.kind, (self.local, args, kwargs), self._options, True)

    def map(self, /, *iterables: Iterable[Any], return_exceptions: bool = False, **kwargs: Any) -> list[Out]:
        """One job for each item, with the results in order. If any fail, the error's `.results` has the rest."""
        calls = [(self.local, args, kwargs) for args in zip(*iterables, strict=True)]
        return self._runner().map(self.kind, self.local, calls, self._options, return_exceptions) if calls else []

    def _runner(self) -> Runner:
        from gpupool.targets import runner_for

        return runner_for(self.kind, self._options, is_function=True)


class Distributed(Remote[P, R, list[R]]):
    kind = "distributed"


class RayLaunch(Remote[P, R, R]):
    kind = "ray"


class Function(Remote[P, R, R]):
    kind = "function"

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return (self.local if "GPUPOOL_JOB_ID" in os.environ else self.distributed)(*args, **kwargs)


def _decorate(wrapper: type[Remote[Any, Any, Any]], first: Any, options: dict[str, Any]) -> Any:
    if callable(first):
        return wrapper(first, Options().but(**options))
    checked = Options().but(**({} if first is None else {"gpus": first}), **options)
    return lambda function: wrapper(function, checked)


@overload
def distributed(first: Callable[P, R], /, **options: Any) -> Distributed[P, R]: ...
@overload
def distributed(first: int | None = None, /, **options: Any) -> Callable[[Callable[P, R]], Distributed[P, R]]: ...
def distributed(first: Any = None, /, **options: Any) -> Any:
    """`.distributed()` runs the function once on each GPU, under torch's elastic agent."""
    return _decorate(Distributed, first, options)


@overload
def ray_launch(first: Callable[P, R], /, **options: Any) -> RayLaunch[P, R]: ...
@overload
def ray_launch(first: int | None = None, /, **options: Any) -> Callable[[Callable[P, R]], RayLaunch[P, R]]: ...
def ray_launch(first: Any = None, /, **options: Any) -> Any:
    """`.distributed()` runs the function once, connected to a Ray cluster of its own."""
    return _decorate(RayLaunch, first, options)


@overload
def function(first: Callable[P, R], /, **options: Any) -> Function[P, R]: ...
@overload
def function(first: int | None = None, /, **options: Any) -> Callable[[Callable[P, R]], Function[P, R]]: ...
def function(first: Any = None, /, **options: Any) -> Any:
    """Calling the function runs it in one process on a pool. `.local()` runs it here."""
    return _decorate(Function, first, options)
