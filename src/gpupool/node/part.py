"""One node's part of a job: prepares it, starts its supervisor, and tells the head what happens."""

from __future__ import annotations

import contextlib
import os
import queue
import shutil
import tempfile
import threading
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gpupool.node import hardware
from gpupool.node.bootstrap import short_folder
from gpupool.node.cards import Device
from gpupool.node.environments import Build
from gpupool.node.files import receive_files, send_files
from gpupool.node.folders import JobFolder, remark
from gpupool.node.job.plan import PROGRAM
from gpupool.node.replica import Replica
from gpupool.node.wire import BEAT_SECONDS, SILENCE_SECONDS, Link, LinkLost, Message, Refused, trouble
from gpupool.proxy import exempt_loopback

if TYPE_CHECKING:
    from gpupool.node.worker import Worker

SYNC_SECONDS = 10
LOCAL_DISK = "/scratch"


class Part:
    def __init__(self, worker: Worker, order: Message, devices: list[Device]) -> None:
        self.devices = devices
        self.worker, self.order, self.request = worker, order, order["request"]
        self.on_head = order["head"] == worker.name
        self.folder = JobFolder(worker.root / "jobs" / order["job"])
        if not self.on_head:
            self.folder = JobFolder(worker.root / "parts" / f"{order['job']}.{order['attempt']}")
        self._events: queue.Queue[Message] = queue.Queue(64)
        self._build = Build(
            order["secrets"]["build"], lambda line: self.emit(event="log", body=remark(line)), self.request["snapshot"]
        )
        self._supervisor: Link | None = None
        self._lock = threading.Lock()
        self._heads_copy = Replica(self.folder.path)

    def emit(self, **event: Any) -> None:
        self._events.put(event)

    def obey(self, **order: Any) -> None:
        with self._lock:
            if order["do"] == "stop":
                self._build.stop()
            if self._supervisor:
                with contextlib.suppress(LinkLost):
                    self._supervisor.send(**order)

    def serve(self, head: Link) -> None:
        """Returns once every process of the part is gone. It ends the part if the head falls silent."""
        try:
            if not self.on_head:
                self.worker.store.take(head, self.request["snapshot"])
                receive_files(head, self.folder.path)
                self._heads_copy.held = self.folder.products()
            runner = threading.Thread(target=self._run, daemon=True)
            runner.start()
            try:
                head.stream.settimeout(SILENCE_SECONDS)
                self._relay(head)
                head.stream.settimeout(None)
            except BaseException:
                self.obey(do="stop", grace=1)
                while runner.is_alive():
                    with contextlib.suppress(queue.Empty):
                        self._events.get(timeout=0.05)
                raise
        finally:
            if not self.on_head:
                shutil.rmtree(self.folder.path, ignore_errors=True)

    def _relay(self, head: Link) -> None:
        beaten = synced = time.monotonic()
        told = done = False
        while True:
            with contextlib.suppress(queue.Empty):
                event = self._events.get(timeout=BEAT_SECONDS / 4)
                if event["event"] == "over":
                    return self._sync(head, done)
                done = done or event["event"] == "done"
                head.send(**event)
            if not told and (leaving := self.worker.leaving):
                told = True
                head.send(b"", event="failed", **leaving)
            if time.monotonic() - beaten > BEAT_SECONDS:
                head.send(event="beat")
                head.receive()
                beaten = time.monotonic()
            if time.monotonic() - synced > SYNC_SECONDS:
                self._sync(head)
                synced = time.monotonic()

    def _sync(self, head: Link, succeeded: bool = False) -> None:
        products = {} if self.on_head else self.folder.products()
        if changed := self._heads_copy.outdated(products):
            head.send(event="files", names=changed)
            send_files(head, self.folder.path, changed)
            self._heads_copy.held |= products
        if deleted := self._heads_copy.take_deleted(products, succeeded):
            head.send(event="deleted", names=deleted)

    def _run(self) -> None:
        try:
            with contextlib.ExitStack() as cleanup:
                self._supervise(cleanup)
        except Refused as refusal:
            if self._build.stopped:
                # The job's error may be the earlier one that stopped it.
                self.emit(event="log", body=remark(f"Node {self.worker.name} {refusal}."))
            self.emit(event="failed", kind=refusal.kind, message=str(refusal))
        except Exception as error:
            self.emit(event="failed", kind="setup", message=trouble(error))
        finally:
            self.emit(event="over")

    def _supervise(self, cleanup: contextlib.ExitStack) -> None:
        request, worker = self.request, self.worker
        try:
            environment = worker.environments.prepare(request["environment"], self._build)
        except Refused:
            if self._build.stopped:
                return
            raise
        for folder in (self.folder.output, self.folder.results):
            folder.mkdir(parents=True, exist_ok=True)
        code = Path("/")
        if request["snapshot"]:
            copy = worker.workdirs.borrow(request["snapshot"], request["project"], request["cwd"], self.folder.output)
            code = cleanup.enter_context(copy)
        # Short, because Ray puts sockets in it.
        scratch = Path(tempfile.mkdtemp(prefix="gp-", dir=short_folder()))
        cleanup.callback(shutil.rmtree, scratch, ignore_errors=True)
        variables = {**self._defaults(), **request["env"], **self.order["secrets"]["job"]}
        variables |= self._proxy_exceptions(variables)
        devices = self.devices
        supervisor = cleanup.enter_context(
            worker.starter.supervisor(environment, variables, request, scratch, bool(devices), self.order["more"])
        )
        plan = {
            **{key: self.order[key] for key in ("job", "node_rank", "ranks", "hosts", "token")},
            **{key: request[key] for key in ("launcher", "target", "python")},
            "slots": len(self.order["slots"]) if request["slot"] == "gpu" else 0,
            "devices": devices,
            "fraction": len(self.order["slots"]) / worker.slots[request["slot"]],
            "script": str(code / request["script"]) if request.get("script") else None,
            "logging": request.get("logging"),
            "starts_ray_itself": request.get("starts_ray_itself", False),
            "cold": not request["preload"],
            "tracks_in_output": "GPUPOOL_MLFLOW_STORE" in request["node_env"].get(worker.name, {}),
            "folder": str(self.folder.path),
            "scratch": str(scratch),
            "cwd": str(code / request["cwd"]),
            "path": [*(str(code / entry) for entry in request["path"]), PROGRAM],
            "env": {**variables, **self._assigned(devices), "GPUPOOL_CODE_DIR": str(code)},
        }
        try:
            with self._lock:
                if self._build.stopped:
                    return
                supervisor.send(**plan)
                self._supervisor = supervisor
            failed = False
            while (event := supervisor.receive())["event"] != "over":
                failed = failed or event["event"] == "failed"
                self.emit(**event)
            with self._lock:
                self._supervisor = None
            if failed and devices:
                self._count_cards()
        except LinkLost:
            said = (scratch / "start.log").read_text(errors="replace")[-2000:].strip()
            if said:
                raise Refused(f"could not start the job. Mend what this names:\n{said}", "setup") from None
            raise Refused("lost the job's supervisor, which was killed") from None

    def _count_cards(self) -> None:
        """A lost card may be why the job failed."""
        self.worker.cards.refresh()
        if unfit := self.worker.share.unfit:
            self.emit(event="log", body=remark(f"Node {self.worker.name} {unfit}."))

    def _defaults(self) -> dict[str, str]:
        """What the job's own `env` may override."""
        hosts, rank = self.order["hosts"], self.order["node_rank"]
        variables = {"OMP_NUM_THREADS": "1"} if self.order["ranks"][rank] > 1 else {}
        # With no `=`, NCCL takes eth1 for a prefix of eth10 too.
        if interface := hardware.interface_towards(hosts[rank - 1]):
            variables |= {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": f"={interface}"}
        if ":" in hosts[0]:
            variables["NCCL_SOCKET_FAMILY"] = "AF_INET6"
        if self.request["launcher"] == "ray":
            variables |= {"RAY_AUTH_MODE": "token", "RAY_USAGE_STATS_ENABLED": "0", "RAY_DEDUP_LOGS": "0"}
            variables["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0" if hardware.is_loopback(hosts[0]) else "1"
        if self.worker.settings["boots"]:
            variables |= {"GPUPOOL_SCRATCH": LOCAL_DISK, "FI_EFA_USE_HUGE_PAGE": "0"}
            if os.path.isdir("/usr/local/cuda/bin") and self.request["environment"]["kind"] != "container":
                variables["CUDA_HOME"] = "/usr/local/cuda"
        return {name: value for name, value in variables.items() if name not in os.environ}

    def _proxy_exceptions(self, variables: dict[str, str]) -> dict[str, str]:
        """A proxy cannot reach loopback, or the job's other nodes."""
        before = {**os.environ, **variables}
        after = dict(before)
        exempt_loopback(after)
        changed = {name: value for name, value in after.items() if before.get(name) != value}
        peers = [host for host in self.order["hosts"] if not hardware.is_loopback(host)]
        if peers and "no_proxy" in after:
            names = [name for name in ("no_proxy", "NO_PROXY", "no_grpc_proxy") if after.get(name, "*") != "*"]
            changed |= {name: ",".join([after[name], *peers]) for name in names}
        return changed

    def _assigned(self, devices: list[Device]) -> dict[str, str]:
        return {
            **self.request["node_env"].get(self.worker.name, {}),
            "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
            "CUDA_VISIBLE_DEVICES": ",".join(map(str, devices)),
            **({"RAY_AUTH_TOKEN": self.order["token"]} if self.request["launcher"] == "ray" else {}),
            "GPUPOOL_JOB_ID": self.order["job"],
            "GPUPOOL_ATTEMPT": str(self.order["attempt"]),
            "GPUPOOL_NODE": self.worker.name,
            "GPUPOOL_SLOTS": ",".join(self.order["slots"]),
            "GPUPOOL_OUTPUT_DIR": str(self.folder.output),
            "GPUPOOL_LEASE_FILE": str(self.worker.root / "lease"),
        }
