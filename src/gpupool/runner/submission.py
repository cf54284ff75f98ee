"""A job made ready for a pool: its code, its environment and its shape. It can be sent many times."""

from __future__ import annotations

import io
import os
import re
import secrets
import sys
import time
from pathlib import Path
from typing import IO

from gpupool.errors import NodeError, SpecError
from gpupool.node import logging_setup
from gpupool.node.files import digest_of, is_installed, listing
from gpupool.node.folders import Record
from gpupool.node.job.plan import LAUNCH_PROTOCOL
from gpupool.node.store import offer_snapshot
from gpupool.node.transfer import send_file, send_files
from gpupool.node.wire import Link, Message
from gpupool.options import Options
from gpupool.runner import recipes, tracking
from gpupool.runner.choosing import shape
from gpupool.runner.door import Door
from gpupool.runner.faults import Misfit, Unreachable
from gpupool.runner.group import Group
from gpupool.runner.modules import module_places, own_folders
from gpupool.runner.packing import Packed
from gpupool.runner.project import project_root
from gpupool.runner.reach import Code, Reach, follow_imports, read_file
from gpupool.runner.snapshot import Snapshot, take_snapshot
from gpupool.terminal import say_once, step


def _secrets(options: Options) -> dict[str, str]:
    if unset := [name for name in options.secrets if name not in os.environ]:
        raise SpecError(f"The secret {unset[0]} is not set here. Export it, or take it out of secrets.")
    return {name: os.environ[name] for name in options.secrets}


def _refuse_own_devices(variables: dict[str, str], has_gpus: bool) -> None:
    """The queue hands out the cards, and sets these two to match."""
    assigned = {"CUDA_VISIBLE_DEVICES": [] if has_gpus else ["", "-1"], "CUDA_DEVICE_ORDER": ["PCI_BUS_ID"]}
    for name, harmless in assigned.items():
        if name in variables and variables[name] not in harmless:
            raise SpecError(
                f"A job cannot be given {name}, since gpupool chooses its GPUs. Leave it out: "
                "gpus= says how many it gets, and the pool's `devices` which ones it may get."
            )


def _collective_settings(group: Group) -> dict[str, str]:
    """On this machine the caller's own hold, as they would under torchrun."""
    if group.pool.cloud != "local":
        return {}
    return {name: value for name, value in os.environ.items() if name.startswith(("NCCL_", "GLOO_"))}


def _script_of(command: list[str] | None) -> Path | None:
    script = Path(os.path.abspath(command[0])) if command and command[0].endswith(".py") else None
    if script and not script.is_file():
        raise SpecError(f"There is no script {script}. Check the path.")
    return script


def _callers_script() -> Path | None:
    file = getattr(sys.modules["__main__"], "__file__", None)
    return Path(os.path.abspath(file)) if file and file.endswith(".py") and not is_installed(file) else None


def _reach_of(work: list[str] | Code) -> Reach:
    """A program may be given scripts, as in `python train.py`."""
    if isinstance(work, Code):
        return follow_imports(work, own_folders())
    start, folders = Code(), [os.getcwd()]
    if work[0] == "-m":
        start.imports = start.early_imports = {work[1], f"{work[1]}.__main__"}
    for script in [Path(word) for word in work if word.endswith(".py") and os.path.isfile(word)][:1]:
        start.add(read_file(script))
        folders.insert(0, os.path.abspath(script.parent))
    return follow_imports(start, [*folders, *own_folders()])


def _refuse_launcher(command: list[str]) -> None:
    """Every rank would start ranks of its own, on the same GPUs."""
    module = r"(python[\d.]* )?-m torch\.distributed\.(run|launch)"
    if launcher := re.match(rf"(torchrun|{module})( |$)", " ".join([os.path.basename(command[0]), *command[1:3]])):
        raise SpecError(f"gpupool starts the ranks itself. Leave out `{launcher[1]}` and its options: name the script.")


class Submission:
    def __init__(
        self, group: Group, kind: str, name: str, options: Options, work: list[str] | Code, in_place: bool
    ) -> None:
        """`work` is a command line, or a pickled function's code.

        `in_place` runs in the caller's own folder and variables, with nothing sent.
        """
        self.group, self.options = group, options
        command = work if isinstance(work, list) else None
        if group.head().facts.get("launch_protocol") != LAUNCH_PROTOCOL:
            raise NodeError(
                f"Pool {group.pool.name} is running jobs under another release of gpupool. They can be followed and "
                "fetched. Submit this one when they are over, or with that release."
            )
        image = recipes.image_of(options, group.pool.image)
        if not command:
            recipes.check_python(image)
        named_secrets = _secrets(options)
        job_secrets = {**(os.environ if in_place else {}), **named_secrets}
        env = {**_collective_settings(group), **(image.env if image else {})}
        env |= {key: str(value) for key, value in options.env.items()}
        wanted = shape(group, kind, options, shares_cards=in_place)
        _refuse_own_devices(env | named_secrets, has_gpus=wanted["slot"] == "gpu")
        if command and kind == "distributed" and wanted["count"] > 1:
            _refuse_launcher(command)
        recipe = recipes.recipe_for(group.pool, image, group.head().facts)
        same_environment = group.pool.cloud == "local" and recipe.get("python") == sys.executable
        self.snapshot: Snapshot | None = None
        self.reach = _reach_of(work)
        build_secrets = recipes.build_secrets(recipe)
        self.request: Message = {
            **(self._code_in_place(command) if in_place else self._code(command, recipe, same_environment)),
            **wanted,
            "name": name,
            "kind": kind,
            "service": kind in ("service", "workers"),
            "launcher": {"distributed": "elastic" if options.torch else "plain", "ray": "ray"}.get(kind, "plain"),
            "each_slot": kind == "distributed",
            "python": None if command else recipes.PYTHON,
            "environment": recipe,
            "env": env,
            "node_env": {},
            "timeout": options.timeout,
            "retries": options.retries or 0,
            "retry_on_error": options.retry_on_error,
            "has_build_secrets": bool(build_secrets),
            "logging": None if command else logging_setup.capture(),
            "starts_ray_itself": self.reach.imports("ray") and "init" in self.reach.code.names,
        }
        self.request["preload"] = self._preload()
        self.secrets = {
            "job": {key: value for key, value in job_secrets.items() if key in options.secrets or key not in env},
            "build": build_secrets,
        }
        if self.request["slot"] == "gpu" and not all(each["real_gpus"] or each["trouble"] for each in group.members):
            fault = group.head().facts["driver_fault"]
            cause = f"cannot use its GPUs ({fault})" if fault else "has fewer GPUs than slots"
            say_once(f"Pool {group.pool.name} {cause}, so its ranks run on the CPU.")

    def _code_in_place(self, command: list[str] | None) -> Message:
        script = _script_of(command) or _callers_script()
        placed = {"cwd": os.getcwd(), "path": own_folders(), "script": script and str(script)}
        return {"snapshot": None, "target": command, **placed}

    def _code(self, command: list[str] | None, recipe: Message, same_environment: bool) -> Message:
        root, own_script = project_root(), _script_of(command)
        script = own_script or _callers_script()
        with step("Reading the project"):
            also = module_places(root, self.reach.modules, script, same_environment) | recipes.sent_paths(recipe)
            if own_script and own_script.is_relative_to(root):
                also[f"project/{own_script.relative_to(root)}"] = own_script
            self.snapshot = snapshot = take_snapshot(self.options.include, also)
        cwd = str(snapshot.place_of(Path.cwd()))
        place = script and (snapshot.place_of(script) or f"extra/{script.name}")
        if own_script and command:
            command = [os.path.relpath(str(place), cwd), *command[1:]]
        placed = {"project": digest_of(str(root)), "cwd": cwd, "path": snapshot.import_path(), "script": place}
        return {"snapshot": snapshot.digest, "target": command, **placed}

    def _preload(self) -> list[str]:
        if not (self.options.warm and self.options.torch):
            return []
        library = "ray" if self.request["launcher"] == "ray" else "torch"
        if self.request["launcher"] == "plain" and not self.reach.imports("torch"):
            return []
        if early := self.reach.code.early_variables:
            say_once(
                f"The job sets {', '.join(sorted(early))} before {library} loads, so it starts in a new interpreter."
            )
            return []
        return [library]

    def send(self, call: Packed | None, detached: bool, secret_env: dict[str, str] | None = None) -> Record:
        job = f"{time.strftime('%m%d-%H%M%S')}-{secrets.token_hex(4)}"
        file = call.file if call else io.BytesIO()
        run = tracking.prepare(self.group, self.request, job, self.reach, self.options.mlflow, detached)
        with file, run as tracked, step("Sending the job"):
            hidden = {**tracked.secrets, **self.secrets["job"], **(secret_env or {})}
            # A job that runs in place gets all the caller's variables this way, and few of those are secrets.
            masked = [*tracked.secrets, *self.options.secrets, *(secret_env or {})]
            request = {**self.request, "node_env": tracked.node_env, "has_secrets": bool(hidden), "masked": masked}
            fields = {"job": job, "request": request, "secrets": {**self.secrets, "job": hidden}}
            try:
                return self.group.on_head(lambda head: self._deliver(head, fields, file, tracked))
            except Misfit:
                request |= shape(self.group, request["kind"], self.options, not self.snapshot, fresh=True)
                return self.group.on_head(lambda head: self._deliver(head, fields, file, tracked))

    def _deliver(self, head: Door, fields: Message, call: IO[bytes], tracked: tracking.Tracked) -> Record:
        """A head that may have taken the job is the only one that is asked again, so that it runs once."""
        heard = False

        def dialogue(link: Link) -> Record:
            nonlocal heard
            link.send(op="submit", **fields)
            offer_snapshot(link, lambda digests: self.snapshot.send(link, digests) if self.snapshot else None)
            heard = True
            send_file(link, "call", call, 0o600)
            send_files(link, tracked.folder, listing(tracked.folder / "output", "output/") if tracked.seeded else [])
            return link.receive()

        for pause in (0.5, 1, 2, 4, 8, 0):
            try:
                return head.talk(dialogue)
            except Unreachable as error:
                if not heard:
                    raise
                cause = error
                time.sleep(pause)
        raise NodeError(f"{cause} It may have taken job {fields['job']}: see `gpupool jobs` before you submit again.")
