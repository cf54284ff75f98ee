"""Dockerfiles and cloud-init: valid, selective, and safe for any text."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpupool as gp
from gpupool.images.dockerfile import render_dockerfile
from tests.provision import REPOSITORY
from tests.provision.wheels import WHEELS
from tests.support.commands import gpupool, run
from tests.support.containers import BASE, inside, serving, use_podman
from tests.support.packages import source_files, write_files
from tests.support.user_data import files_in, user_data

PIECES = [
    "'",
    '"',
    "\n",
    "\r",
    "\\",
    " ",
    "$(touch pwned)",
    "`touch pwned`",
    "{{ 7*7 }}",
    "{% x %}",
    "${HOME}",
    ";",
    "#",
    "é😀",
    "a",
]
NASTY = st.lists(st.sampled_from(PIECES), min_size=1, max_size=5).map("".join)


@pytest.mark.parametrize(
    ("gpu", "image", "said"),
    [
        ("v100", {"cuda": {"version": "13.0"}}, "CUDA 13 dropped cards older than a T4. Use CUDA 12.9"),
        ("b200:8", {"cuda": {"version": "12.6"}}, "Blackwell cards need CUDA 12.8 or later. Use CUDA 12.8"),
        ("t4", {"cuda": {"version": "13.0"}, "driver": "570"}, "needs driver 580 or later, not 570"),
        ("t4", {"cuda": {"version": "12.2"}, "ubuntu": "24.04"}, "Use `ubuntu: '22.04'`"),
        ("t4", {"cuda": {"version": "13.0", "cudnn": 8}}, "cuDNN 8 exists only for"),
        ("v100", {"driver": "590"}, "driver 590 has dropped the v100. Use driver 580"),
        ("b200:8", {"driver": "550"}, "too old for the b200"),
        ("b200:8", {"pip": ["torch==2.13.0+cu126"]}, "cu126 build cannot work: Blackwell.*Use cu130"),
        ("b200:8", {"pip": ["torch==2.6.0"]}, "has no build that can work.*Use torch==2.16.* with cu132"),
        ("v100", {"pip": ["torch>=2.15"]}, "Use torch==2.14.* with cu126"),
        ("t4", {"pip": ["torch==2.13.0+cu128"]}, "has no such build"),
    ],
)
def test_the_plan_refuses_what_cannot_work_and_names_what_can(gpu, image, said):
    with pytest.raises(gp.SpecError, match=said):
        user_data(image, gpu=gpu)


@pytest.mark.parametrize("package", ["cuda", "cuda-12-8", "cuda-runtime-12-8", "cuda-toolkit", "cuda-toolkit-12=1"])
def test_metapackages_are_refused_with_the_list_to_use(package):
    with pytest.raises(gp.SpecError, match=r"metapackage.*libraries: \[cublas"):
        gp.ImageSpec(apt=[package])


@given(NASTY)
def test_fields_that_reach_a_shell_bare_take_no_special_text(text):
    fields = [
        *({key: f"a{text}b"} for key in ("ubuntu", "python", "driver", "container")),
        {"apt": [f"a{text}b"]},
        {"env": {f"a{text}b": ""}},
        *(
            {"cuda": {"version": "12.8", key: f"http://a{text}b"}}
            for key in ("version", "libraries", "build", "repository")
        ),
    ]
    for field in fields if text.strip("a") else []:
        with pytest.raises(gp.SpecError):
            gp.ImageSpec(**field)
    if text.strip("a"):
        with pytest.raises(gp.SpecError):
            render_dockerfile(gp.ImageSpec(), f"a{text}b")


@settings(max_examples=60)
@given(NASTY)
def test_free_text_stays_text(tmp_path_factory, text):
    folder, requirement, line = tmp_path_factory.mktemp("text"), f"a @ file:///{text.replace(' ', '')}z", f"a{text}z"
    fields = {"pip": [requirement], "conda": {"channels": [line], "dependencies": [line]}}
    assert json.loads(render_dockerfile(gp.ImageSpec(command=[text])).splitlines()[-1].removeprefix("CMD ")) == [text]
    assert files_in(user_data({"env": {"A": text}, "command": text})) == files_in(user_data())
    if re.search("[\r\n]", text):
        for field in (*fields.items(), ("env", {"A": text})):
            with pytest.raises(gp.SpecError):
                render_dockerfile(gp.ImageSpec(**dict([field])))
        return
    steps = render_dockerfile(gp.ImageSpec(**fields)).replace("\\\n", "").split("\n")
    (writes,) = [step for step in steps if step.endswith("> /tmp/requirements.txt")]
    (creates,) = [step for step in steps if "/tmp/create.py /opt/env" in step]
    assert run("sh", "-c", writes[4:].removesuffix("> /tmp/requirements.txt"), cwd=folder).stdout == f"{requirement}\n"
    recipe = json.loads(run("sh", "-c", "printf %s " + creates.partition("/opt/env")[2], cwd=folder).stdout)
    assert recipe["channels"] == recipe["dependencies"][:1] == [line]
    assert not list(folder.iterdir())


def add_package(repository, name, version="1", files=()):
    root = repository.parent / f"{name}_{version}"
    control = f"Package: {name}\nVersion: {version}\nArchitecture: all\nMaintainer: none\nDescription: stand-in\n"
    for path, text in {
        "DEBIAN/control": control,
        **dict(files),
    }.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(text)
        (root / path).chmod(0o755 if "bin/" in path else 0o644)
    run("dpkg-deb", "--build", root, repository / f"{name}_{version.replace('+', '_')}_all.deb")


def test_the_dockerfile_builds_and_holds_exactly_what_was_asked(tmp_path, project, monkeypatch):
    use_podman(tmp_path, monkeypatch)
    served = tmp_path / "served"
    for name in ("cuda", "os"):
        (served / name).mkdir(parents=True)
    (served / "wheels").symlink_to(WHEELS)
    with serving(served) as (url, asked):
        source = {"etc/apt/sources.list.d/cuda.list": f"deb [trusted=yes] {url}/cuda ./\n"}
        add_package(served / "cuda", "cuda-keyring", "1.1-1", source)
        add_package(served / "cuda", "cuda-nvcc-12-8", files={"usr/local/cuda-12.8/bin/nvcc": ""})
        for name in ("libcublas-12-8", "libcublas-dev-12-8", "libcublas-13-0", "libcufft-12-8", "cuda-cudart-dev-12-8"):
            add_package(served / "cuda", name)
        for version in ("2.25.1-1+cuda12.8", "2.26.2-1+cuda12.8", "2.27.1-1+cuda12.9", "2.28.3-1+cuda13.0"):
            add_package(served / "cuda", "libnccl2", version), add_package(served / "cuda", "libnccl-dev", version)
        for version in ("9.8.0.87-1", "9.10.2.21-1"):
            for name in ("libcudnn9-cuda-12", "libcudnn9-dev-cuda-12"):
                add_package(served / "cuda", name, version)
        add_package(served / "os", "build-essential", files={"usr/bin/gcc": ""})
        for name in ("python3-dev", "git", "ffmpeg"):
            add_package(served / "os", name, "99")
        for name in ("cuda", "os"):
            (served / name / "Packages").write_text(run("dpkg-scanpackages", "-m", ".", cwd=served / name).stdout)
        (project / "Containerfile").write_text(
            f"FROM {BASE}\nRUN rm -f /etc/apt/sources.list.d/*\n"
            f"RUN echo 'deb [trusted=yes] {url}/os ./' > /etc/apt/sources.list\n"
            f"ENV PIP_NO_INDEX=1 PIP_FIND_LINKS={url}/wheels/ PATH=/usr/sbin:/usr/bin:/sbin:/bin\n"
        )
        run("podman", "build", "--network=host", "--tag=localhost/offline", project)
        python = inside(BASE, "/usr/bin/python3", "-V").split()[1]
        tricky = "".join(piece for piece in PIECES if piece not in "\r\n") + "\\"
        (project / "pyproject.toml").write_text('[project]\nname = "a"\nversion = "1"\ndependencies = ["tabulate"]\n')
        write_files(project / "kernel", source_files("kernel", before="import tabulate"))
        gp.create_software_environment(
            "mine",
            pip=["--no-index", f"--find-links {url}/wheels/", "pyproject.toml", "-e ./kernel"],
            python=python,
            cuda={
                "version": "12.8",
                "libraries": ["cublas", "cudnn", "nccl"],
                "build": ["nvcc"],
                "repository": f"{url}/cuda",
            },
            apt=["ffmpeg"],
            env={"TRICKY": tricky},
            command=["python", "-c", "import os, sys, kernel; print(os.environ['TRICKY'] == sys.argv[1])", tricky],
        )
        gpupool("image", "build", "mine", "--base", "localhost/offline", "--engine", "podman")
    assert any("cuda-nvcc" in path for path in asked) and any("libnccl-dev_2.26.2" in path for path in asked)
    installed = dict(line.split() for line in inside("gpupool-mine", "dpkg-query", "-W").splitlines())
    assert {
        name: version for name, version in installed.items() if re.match("cuda|lib(cub|cuf|cud|nccl)|nvidia|ffm", name)
    } == {
        "cuda-keyring": "1.1-1",
        "libcublas-12-8": "1",
        "libcudnn9-cuda-12": "9.10.2.21-1",
        "libnccl2": "2.26.2-1+cuda12.8",
        "ffmpeg": "99",
    }
    assert inside("gpupool-mine", "sh", "-c", "command -v nvcc || command -v gcc || echo neither") == "neither\n"
    assert run("podman", "run", "--rm", "--network=host", "gpupool-mine").stdout == "True\n"


@pytest.mark.parametrize("path", sorted(REPOSITORY.glob("images/*.yaml")), ids=lambda path: path.stem)
def test_every_ready_image_renders_and_no_container_gets_a_driver(path):
    dockerfile = gpupool("image", "render", path).stdout
    assert dockerfile.startswith("FROM ") and not re.search("nvidia-(open|driver)|cuda-drivers", dockerfile)
    assert ("cuda-keyring" in dockerfile) == (path.stem == "cuda-extension")
    assert "/opt/gpupool/setup.sh" in files_in(gpupool("image", "render", path, "--cloud-init", "g5.xlarge").stdout)
