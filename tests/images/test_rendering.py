"""Both Dockerfiles of an image, built by podman from repositories on loopback."""

import os
import re

import pytest

import gpupool as gp
from gpupool.util.proxy import exempt_loopback
from tests.provision.wheels import WHEELS
from tests.support.commands import gpupool, run
from tests.support.containers import BASE, inside, serving, use_podman
from tests.support.packages import source_files, wheel, write_files

TRICKY = "'\"\\ $(touch pwned)`touch pwned`{{ 7*7 }}{% x %}${HOME};#é😀a\\"


def build_with_gpupool(project):
    gpupool("image", "build", "mine", "--base", "localhost/offline", "--engine", "podman")


def build_what_is_rendered(project):
    (project / "Dockerfile").write_text(gpupool("image", "render", "mine", "--base", "localhost/offline").stdout)
    env = dict(os.environ)
    exempt_loopback(env)
    run("podman", "build", "--network=host", "--tag=gpupool-mine", f"--file={project}/Dockerfile", project, env=env)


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


@pytest.mark.parametrize(("build", "imported"), [(build_with_gpupool, "tabulate"), (build_what_is_rendered, "torch")])
def test_the_dockerfile_builds_and_holds_exactly_what_was_asked(tmp_path, project, monkeypatch, build, imported):
    """A local package imports another while it builds. A Dockerfile that stands alone foresees that only of torch."""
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
        (project / "pyproject.toml").write_text('[project]\nname = "a"\nversion = "1"\ndependencies = ["tabulate"]\n')
        write_files(project / "kernel", source_files("kernel", before=f"import {imported}"))
        torch = wheel(project / "dist", "torch", "2.9.0")
        gp.create_software_environment(
            "mine",
            pip=[
                "--no-index",
                f"--find-links {url}/wheels/",
                "pyproject.toml",
                f"torch @ {torch.as_uri()}",
                "-e ./kernel",
            ],
            python=python,
            cuda={
                "version": "12.8",
                "libraries": ["cublas", "cudnn", "nccl"],
                "build": ["nvcc"],
                "repository": f"{url}/cuda",
            },
            apt=["ffmpeg"],
            env={"TRICKY": TRICKY},
            command=["python", "-c", "import os, sys, kernel; print(os.environ['TRICKY'] == sys.argv[1])", TRICKY],
        )
        build(project)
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
