"""The process in which an item server runs the user's function, one item after another."""

from __future__ import annotations

import functools
import io
import json
import os
import pickle
import re
import select
import socket
import struct
import sys
import types
from collections.abc import Callable
from typing import TYPE_CHECKING

from gpupool.node.job import interpreter, item_values, processes, rank, script
from gpupool.protocol.codec import decode, to_json
from gpupool.protocol.failures import Failure, FailureKind, Refused
from gpupool.protocol.items import Outcome, Pickle, receive_pickle, send_pickles
from gpupool.protocol.wire import Link, LinkLost
from gpupool.util.log import ignoring

if TYPE_CHECKING:
    import asyncio

# The sizes of a pickle and of a failure in JSON, which follow.
_HEADER = struct.Struct("!QI")
# After most such errors, every later call to CUDA in that process fails too.
_BREAKS_CUDA = re.compile(r"CUDA error|CUDA_ERROR_|cudaError|CUBLAS_STATUS_|CUDNN_STATUS_")
_LOAD_REMEDY = "Install what it needs in the image, or keep its module inside the project"


def _send(link: Link, pickled: Pickle, failure: Failure | None = None) -> None:
    text = to_json(failure) if failure else b""
    send_pickles(link, [_HEADER.pack(len(pickled), len(text)), pickled, text])


def _receive(link: Link) -> tuple[Pickle, Failure | None]:
    size, failure_size = _HEADER.unpack(receive_pickle(link, _HEADER.size))
    pickled = receive_pickle(link, size)
    if not failure_size:
        return pickled, None
    return pickled, decode(Failure, json.loads(receive_pickle(link, failure_size)))


class ItemProcess:
    """A child that has loaded the function. The server never loads it, so it can always fork a clean one."""

    def __init__(self, pickled_call: bytes, after_fork: Callable[[], None]) -> None:
        """Start it, and wait until it is ready. Raises Refused if it cannot load the function."""
        self._socket, theirs = socket.socketpair()
        self._link = Link(self._socket)

        def child() -> None:
            self._socket.close()
            after_fork()
            _run_items(theirs, pickled_call)

        self._pid = processes.fork(child)
        self._has_ended = False
        theirs.close()
        try:
            failure = _receive(self._link)[1]
        except LinkLost:
            raise Refused(f"{self._kill().message}, while it loaded the function", FailureKind.SETUP) from None
        if failure:
            raise Refused(failure.message, failure.kind)

    def is_alive(self) -> bool:
        """Whether it can take an item. If it has died since the last one, that is no item's failure."""
        if not self._has_ended and self._link.has_hung_up():
            print(f"gpupool: Between two items, the map's process {self._kill().message}.", file=sys.stderr)
        return not self._has_ended

    def run(self, position: int, item: Pickle, timeout: float | None) -> Outcome:
        """Run one item. That may end the process."""
        try:
            _send(self._link, item)
            if timeout and not self._answers_within(timeout):
                self._kill()
                return Outcome(position, b"", Failure(FailureKind.TIMEOUT, f"ran past its timeout of {timeout:g}s"))
            pickled, failure = _receive(self._link)
        except LinkLost:
            return Outcome(position, b"", self._kill())
        if failure and _BREAKS_CUDA.search(failure.message):
            self._kill()
        return Outcome(position, pickled, failure)

    def interrupt(self) -> None:
        """Make `run` return, from another thread."""
        processes.kill_groups([self._pid])

    def finish(self) -> None:
        """Let it end as an interpreter does, with its exit handlers run and its files flushed."""
        if not self._has_ended:
            self._socket.shutdown(socket.SHUT_WR)
            os.waitpid(self._pid, 0)

    def _answers_within(self, seconds: float) -> bool:
        poller = select.poll()
        poller.register(self._socket, select.POLLIN)
        # poll takes no more than 24 days.
        return bool(poller.poll(min(seconds * 1000, 2**31 - 1)))

    def _kill(self) -> Failure:
        """End it and what it has started, which may hold the GPU's memory. Returns how it ended."""
        self._has_ended = True
        processes.kill_groups([self._pid])
        code = os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])
        self._socket.close()
        return rank.death_failure(code)


# The rest runs in the child.


def _run_items(stream: socket.socket, pickled_call: bytes) -> None:
    os.setpgid(0, 0)
    processes.die_with_parent()
    # The server learns of this process's death when the socket closes, so no child may hold it open.
    os.register_at_fork(after_in_child=stream.close)
    interpreter.reseed()
    link, pid, preloaded = Link(stream), os.getpid(), len(sys.modules)
    try:
        function, _, keywords = script.load_call(io.BytesIO(pickled_call), None)
    except Exception as error:
        message = f"could not load the function or its arguments: {error!r}. {_LOAD_REMEDY}"
        _send(link, b"", Failure(FailureKind.SETUP, message))
        return
    item_values.note_received()
    with ignoring("waiting for the next item", LinkLost):
        _send(link, b"")
        while True:
            _send(link, *_run_item(function, keywords, _receive(link)[0]))
    # A process that the user's code forked may come this far too.
    if os.getpid() == pid:
        interpreter.end(True, preloaded, ran_script=False)


def _run_item(
    function: Callable[..., object], keywords: dict[str, object], item: Pickle
) -> tuple[Pickle, Failure | None]:
    try:
        arguments = pickle.loads(item)
    except Exception as error:
        return b"", Failure(FailureKind.SETUP, f"could not load its arguments: {error!r}. {_LOAD_REMEDY}")
    try:
        result = function(*arguments, **keywords)
        if isinstance(result, types.CoroutineType):
            result = _event_loop().run_until_complete(result)
    except SystemExit as leaving:
        code = leaving.code if isinstance(leaving.code, int) else int(leaving.code is not None)
        return b"", Failure(
            FailureKind.EXITED, f"called sys.exit({leaving.code!r}) instead of returning", exit_code=code
        )
    except BaseException as error:
        frames = error.__traceback__
        # The traceback starts at the user's own code.
        return _pickled_exception(error), rank.raised_failure(error, frames and (frames.tb_next or frames))
    try:
        return item_values.dump_result(result), None
    except Exception as error:
        remedy = "Return plain data, or write it to GPUPOOL_OUTPUT_DIR"
        return b"", Failure(FailureKind.SETUP, f"returned a result that cannot be pickled: {error}. {remedy}")


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One loop for all items, since a client that they share belongs to the loop in which it was made."""
    import asyncio

    return asyncio.new_event_loop()


def _pickled_exception(error: BaseException) -> bytes:
    """Empty if it cannot be pickled, or is too large."""
    with ignoring("pickling an item's exception", Exception):
        pickled = item_values.dump_result(error)
        if len(pickled) < rank.LARGEST_EXCEPTION:
            return pickled
    return b""
