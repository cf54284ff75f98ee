"""Builds a job's request. It connects to nothing, so `gpupool run --dry-run` prints what a real run sends."""

from __future__ import annotations

import dataclasses
import os
import re
import sys
from dataclasses import dataclass, field
from pathlib import Path

from gpupool.errors import SpecError
from gpupool.node.job import logging_setup
from gpupool.protocol.inventory import Pool
from gpupool.protocol.recipe import Recipe
from gpupool.protocol.request import JobKind, JobPolicy, JobRequest, JobSecrets, Launcher, SlotKind
from gpupool.protocol.scaling import DEFAULT_RETRIES
from gpupool.runner.data_notation import parse_source
from gpupool.runner.jobs.open_ports import refuse_open_ports
from gpupool.runner.jobs.sizing import PoolHardware, shape_for
from gpupool.runner.options import Options
from gpupool.runner.packing import recipes
from gpupool.runner.packing.analysis import CodeAnalysis, CodeSummary, follow_imports, read_file
from gpupool.runner.packing.commit import commit_of
from gpupool.runner.packing.modules import module_places, own_folders
from gpupool.runner.packing.project import project_root
from gpupool.runner.packing.snapshot import Snapshot, take_snapshot
from gpupool.util.files import digest_of, is_installed
from gpupool.util.terminal import say_once, step


@dataclass(frozen=True)
class Work:
    """What a job runs: a command line, or a pickled function of which `code` is the summary."""

    kind: JobKind
    name: str
    command: list[str] | None = None
    code: CodeSummary | None = None

    @property
    def is_shell(self) -> bool:
        """Whether it only holds slots for a shell. The other services are functions, and listen on ports."""
        return self.kind.is_service and bool(self.command)

    @classmethod
    def of_command(cls, command: list[str], ray: bool) -> Work:
        """A script, `-m MODULE` or a program, as torchrun would run it or as a Ray driver."""
        program = command[1] if command[0] == "-m" else command[0]
        return cls(JobKind.RAY if ray else JobKind.DISTRIBUTED, os.path.basename(program), command)


@dataclass(frozen=True)
class PreparedJob:
    """A request, with what is sent beside it. It can be submitted many times."""

    request: JobRequest
    secrets: JobSecrets
    snapshot: Snapshot | None
    analysis: CodeAnalysis = field(repr=False)
    commit: str | None = None

    @property
    def calls_storage_path(self) -> bool:
        """Whether its code seems to call `gp.runtime.storage_path()`."""
        code = self.analysis.code
        return "storage_path" in code.names and ("runtime" in code.names or self.analysis.imports("gpupool"))


@dataclass(frozen=True)
class _CodeLayout:
    """Where a job finds its code. The fields are those of `JobRequest`."""

    snapshot: Snapshot | None
    project: str
    command: list[str] | None
    script: str | None
    cwd: str
    path: list[str]


def build_request(work: Work, options: Options, pool: Pool, hardware: PoolHardware, in_place: bool) -> PreparedJob:
    """Make a job ready for a pool. `in_place` runs it in the caller's own folder and variables, with nothing sent."""
    image = recipes.image_of(options, pool.image)
    if not work.command:
        recipes.check_python(image)
    shape = shape_for(work.kind, options, hardware)
    if work.command and work.kind is JobKind.DISTRIBUTED and shape.count > 1:
        _refuse_launcher(work.command)

    env = _collective_settings() if pool.is_local else {}
    env |= image.env if image else {}
    env |= {name: str(value) for name, value in options.env.items()}
    secrets = named_secrets(options)
    _refuse_own_devices(env | secrets, has_gpus=shape.slot is SlotKind.GPU)
    if in_place:
        # The caller's other variables are not stored either, since any of them may be a secret.
        secrets |= {name: value for name, value in os.environ.items() if name not in env}

    recipe = recipes.recipe_for(pool, image, hardware.has_gpus, hardware.capability, hardware.driver)
    build_secrets = recipes.build_secrets(recipe)
    analysis = _analyze(work)
    # Data is linked into the working folder, which must not be the caller's own.
    if in_place and not options.data:
        layout = _layout_in_place(work)
    else:
        layout = _layout_in_snapshot(work, options, pool, recipe, analysis)
    launcher = _launcher_for(work.kind, options)
    if not (pool.trusts_network or work.is_shell):
        refuse_open_ports(pool, work.kind, launcher, shape, analysis)
    policy = {each.name: getattr(options, each.name) for each in dataclasses.fields(JobPolicy)}
    policy["retries"] = retries_for(work.kind, options, pool)
    request = JobRequest(
        name=work.name,
        kind=work.kind,
        launcher=launcher,
        slot=shape.slot,
        count=shape.count,
        nodes=shape.nodes,
        command=layout.command,
        python=None if work.command else recipes.PYTHON,
        script=layout.script,
        snapshot=layout.snapshot.digest if layout.snapshot else None,
        project=layout.project,
        cwd=layout.cwd,
        path=layout.path,
        environment=recipe,
        env=env,
        preload=_preload(launcher, options, analysis),
        logging=None if work.command else logging_setup.capture(),
        starts_ray_itself=analysis.imports("ray") and "init" in analysis.code.names,
        has_secrets=bool(secrets),
        has_build_secrets=bool(build_secrets),
        masked=list(options.secrets),
        **policy,
    )
    commit = commit_of(project_root(), layout.snapshot.digest) if layout.snapshot else None
    return PreparedJob(request, JobSecrets(secrets, build_secrets), layout.snapshot, analysis, commit)


def retries_for(kind: JobKind, options: Options, pool: Pool) -> int:
    """The `retries` that the options give, or else the pool's default."""
    if options.retries is not None:
        return options.retries
    return DEFAULT_RETRIES if pool.scaling and not kind.is_service else 0


def named_secrets(options: Options) -> dict[str, str]:
    """The values here of the variables that `secrets` names."""
    if unset := [name for name in options.secrets if name not in os.environ]:
        raise SpecError(f"The secret {unset[0]} is not set here. Export it, or take it out of secrets.")
    return {name: os.environ[name] for name in options.secrets}


def _collective_settings() -> dict[str, str]:
    """The caller's own settings of NCCL and gloo, which hold on this machine as they would under torchrun."""
    return {name: value for name, value in os.environ.items() if name.startswith(("NCCL_", "GLOO_"))}


def _refuse_own_devices(variables: dict[str, str], has_gpus: bool) -> None:
    """Refuse the two variables that gpupool sets to match the GPUs which the queue hands out."""
    assigned = {"CUDA_VISIBLE_DEVICES": [] if has_gpus else ["", "-1"], "CUDA_DEVICE_ORDER": ["PCI_BUS_ID"]}
    for name, harmless in assigned.items():
        if name in variables and variables[name] not in harmless:
            raise SpecError(
                f"A job cannot be given {name}, since gpupool chooses its GPUs. Leave it out: "
                "gpus= says how many it gets, and the pool's `devices` which ones it may get."
            )


def _refuse_launcher(command: list[str]) -> None:
    """Refuse torchrun as a job's command: every rank would start ranks of its own, on the same GPUs."""
    module = r"(python[\d.]* )?-m torch\.distributed\.(run|launch)"
    start = " ".join([os.path.basename(command[0]), *command[1:3]])
    if launcher := re.match(rf"(torchrun|{module})( |$)", start):
        raise SpecError(f"gpupool starts the ranks itself. Leave out `{launcher[1]}` and its options: name the script.")


def _launcher_for(kind: JobKind, options: Options) -> Launcher:
    if kind is JobKind.RAY:
        return Launcher.RAY
    return Launcher.ELASTIC if kind is JobKind.DISTRIBUTED and options.torch else Launcher.PLAIN


def _preload(launcher: Launcher, options: Options, analysis: CodeAnalysis) -> list[str]:
    if not (options.warm and options.torch):
        return []
    if launcher is Launcher.PLAIN and not analysis.imports("torch"):
        return []
    library = "ray" if launcher is Launcher.RAY else "torch"
    if early := analysis.code.early_variables:
        say_once(f"The job sets {', '.join(sorted(early))} before {library} loads, so it starts in a new interpreter.")
        return []
    return [library]


def _analyze(work: Work) -> CodeAnalysis:
    if work.code:
        return follow_imports(work.code, own_folders())
    command = work.command or []
    start = CodeSummary()
    folders = [os.getcwd(), *own_folders()]
    if command[0] == "-m":
        start.imports = start.early_imports = {command[1], f"{command[1]}.__main__"}
    # A program may be given a script, as in `python train.py`.
    if scripts := [Path(word) for word in command if word.endswith(".py") and os.path.isfile(word)]:
        start.add(read_file(scripts[0]))
        folders.insert(0, os.path.abspath(scripts[0].parent))
    return follow_imports(start, folders)


def _script_of(command: list[str] | None) -> Path | None:
    if not (command and command[0].endswith(".py")):
        return None
    script = Path(os.path.abspath(command[0]))
    if not script.is_file():
        raise SpecError(f"There is no script {script}. Check the path.")
    return script


def _callers_script() -> Path | None:
    file = getattr(sys.modules["__main__"], "__file__", None)
    return Path(os.path.abspath(file)) if file and file.endswith(".py") and not is_installed(file) else None


def _data_places(options: Options) -> list[Path]:
    """The paths here that a job gets as data, so that they are not also sent as code."""
    places = []
    for path, text in options.data.items():
        source = parse_source(text)
        if os.path.lexists(path) and source.root != os.path.abspath(path):
            say_once(f"In the job, {path} is {text}, and not the {path} that you have here.")
        places.append(Path.cwd() / path)
    return places


def _layout_in_place(work: Work) -> _CodeLayout:
    script = _script_of(work.command) or _callers_script()
    return _CodeLayout(None, "", work.command, str(script) if script else None, os.getcwd(), own_folders())


def _layout_in_snapshot(
    work: Work, options: Options, pool: Pool, recipe: Recipe, analysis: CodeAnalysis
) -> _CodeLayout:
    root = project_root()
    named_script = _script_of(work.command)
    script = named_script or _callers_script()
    same_environment = pool.shares_callers_disk and recipe.get("python") == sys.executable
    with step("Reading the project"):
        also = module_places(root, analysis.modules, script, same_environment) | recipes.sent_paths(recipe)
        if named_script and named_script.is_relative_to(root):
            also[f"project/{named_script.relative_to(root)}"] = named_script
        snapshot = take_snapshot(options.include, also, _data_places(options))
    cwd = str(snapshot.place_of(Path.cwd()))
    place = (snapshot.place_of(script) or f"extra/{script.name}") if script else None
    command = work.command
    if command and named_script and place:
        command = [os.path.relpath(place, cwd), *command[1:]]
    return _CodeLayout(snapshot, digest_of(str(root)), command, place, cwd, snapshot.import_path())
