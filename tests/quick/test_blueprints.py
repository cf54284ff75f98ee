"""What decides a baked image's name, and what a plan says of it."""

import pytest

import gpupool as gp
from gpupool.clouds.images import container_mark
from gpupool.images.user_data import Stage, render_setup
from gpupool.placement import place
from gpupool.protocol.repositories import repository_of
from gpupool.stack.images.blueprint import Blueprint

ECR = "123456789012.dkr.ecr.us-east-2.amazonaws.com"
DIGEST = "sha256:" + "0123456789abcdef" * 4
PACKAGE = '[project]\nname = "mine"\nversion = "1"\ndependencies = {}\n'


def spec_of(**pool):
    return gp.ClusterSpec(
        pools={"train": {"cloud": "aws", "gpu": "l4", "bake": True, "image": {"pip": ["torch"]}, **pool}}
    )


def blueprint(**pool):
    placed = place(spec_of(**pool)).pools[0]
    return Blueprint(placed.name, placed.spec, placed.machines[0])


def write_package(folder, needs="[]", code=""):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "pyproject.toml").write_text(PACKAGE.format(needs))
    (folder / "mine.py").write_text(code)


@pytest.mark.parametrize(
    "change",
    [
        {"nodes": 4},
        {"regions": ["eu-central-1"]},
        {"capacity": "spot"},
        {"disk": "1TB"},
        {"cpus": 8},
        {"tags": {"team": "a"}},
        {"image": {"pip": ["torch"], "env": {"A": "1"}}},
    ],
    ids=str,
)
def test_what_is_not_in_an_image_does_not_change_its_name(change):
    assert blueprint(**change).name == blueprint().name


@pytest.mark.parametrize(
    "change",
    [
        {"image": {"pip": ["torch", "six"]}},
        {"image": {"pip": ["torch"], "apt": ["ffmpeg"]}},
        {"image": {"pip": ["torch"], "driver": "580"}},
        {"image": {"pip": ["torch"], "ubuntu": "22.04"}},
        {"image": {"pip": ["torch"], "python": "3.13"}},
        {"image": {"pip": ["torch"], "cuda": {"version": "13.0", "libraries": ["cublas"]}}},
        {"machine_image": "ami-0123"},
        {"gpu": "t4"},
    ],
    ids=str,
)
def test_what_is_in_an_image_changes_its_name(change):
    assert blueprint(**change).name != blueprint().name


def test_the_name_follows_an_own_packages_dependencies_and_not_its_code_or_its_place(project, monkeypatch):
    def name_in(folder, **package):
        write_package(folder, **package)
        monkeypatch.chdir(folder)
        return blueprint(image={"pip": ["-e ."]}).name

    first = name_in(project)
    assert name_in(project.parent / "theirs", code="edited = True") == first
    assert name_in(project, needs='["six"]') != first


def test_a_builder_is_sent_an_own_package_and_not_the_rest_of_the_project(project):
    write_package(project / "lib")
    (project / "notes.txt").write_text("private")
    assert sorted(blueprint(image={"pip": ["./lib"]}).sent_files.files()) == [
        "project/lib/mine.py",
        "project/lib/pyproject.toml",
    ]


def test_a_builder_and_a_baked_node_together_run_every_line_of_a_plain_nodes_set_up():
    made = blueprint(
        gpu="h100:8", image={"driver": "580", "cuda": {"version": "12.8", "libraries": ["nccl"]}, "pip": []}
    )
    plain, baked = (
        render_setup(made.pool.image, made.machine, False, True, each) for each in (Stage.BOTH, Stage.START)
    )
    assert set(plain.splitlines()) <= {*made.setup.splitlines(), *baked.splitlines()}
    assert "nvidia-open" in made.setup and "nvidia-open" not in baked


@pytest.mark.parametrize("needs_hardware", ["modprobe", "nvidia-smi", "fi_info", "mkfs", "enable --now nvidia-fabric"])
def test_a_builder_touches_no_hardware_that_it_lacks(needs_hardware):
    made = blueprint(gpu="h100:8", image={"driver": "580", "pip": []})
    assert needs_hardware in render_setup(made.pool.image, made.machine, False, True)
    assert needs_hardware not in made.setup


def test_an_offline_plan_has_the_cost_of_baking_and_keeping_and_the_steps_that_a_boot_skips():
    image = {"pip": ["six", "torch"], "apt": ["ffmpeg"], "driver": "580"}
    text = str(gp.Stack("lab", spec_of(image=image)).plan(offline=True))
    assert f"image {blueprint(image=image).name} was not looked for" in text
    assert "m6i.xlarge bakes it, at $0.192/h and for at most $0.8" in text and "up to $5.00 a month" in text
    assert "a boot skips: apt (ffmpeg, compilers); driver 580; Python 3." in text and "(torch, six)" in text


def test_a_plan_names_the_own_packages_that_nodes_still_install(project):
    write_package(project / "lib")
    assert "each node installs lib" in str(gp.Stack("lab", spec_of(image={"pip": ["./lib"]})).plan(offline=True))


def test_an_images_description_has_no_url():
    assert "hunter2" not in blueprint(image={"pip": ["https://example.com/hunter2/a-1-py3-none-any.whl"]}).description


@pytest.mark.parametrize(
    ("pool", "refusal"),
    [({"disk": 80}, "too small for a baked image. Use 100GB"), ({"cloud": "local"}, "bake.*needs `cloud: aws or gcp`")],
)
def test_a_pool_that_cannot_boot_from_a_baked_image_is_refused(pool, refusal):
    with pytest.raises(gp.SpecError, match=refusal):
        spec_of(**pool)


def test_a_rehearsal_bakes_nothing():
    assert "image" not in str(gp.Stack("lab", spec_of(), local=True).plan(offline=True))


@pytest.mark.parametrize(
    ("container", "place"),
    [
        (f"{ECR}/team/train:v1", ("aws", "123456789012", "us-east-2", "team/train")),
        (f"{ECR}/train@{DIGEST}", ("aws", "123456789012", "us-east-2", "train")),
        ("europe-west4-docker.pkg.dev/lab/models/deep/train:v1", ("gcp", "lab", "europe-west4", "models")),
        ("eu.gcr.io/lab/train", ("gcp", "lab", "europe", "eu.gcr.io")),
        (f"{ECR}.example.com/train", None),
        ("us-docker.pkg.dev.example.com/lab/models/train", None),
        ("public.ecr.aws/lab/train", None),
        ("nvcr.io/nvidia/pytorch:25.01-py3", None),
    ],
)
def test_a_role_logs_in_only_to_its_clouds_own_registry(container, place):
    found = repository_of(container)
    assert (found and (found.cloud, found.owner, found.region, found.name)) == place


@pytest.mark.parametrize(
    ("container", "mark"),
    [(f"{ECR}/gpupool/a@{DIGEST}", DIGEST[7:39]), (f"{ECR}/gpupool/a:v1", "v1"), (f"{ECR}/team/a:v1", None)],
)
def test_only_nodes_that_run_a_pushed_container_are_tagged_with_it(container, mark):
    assert container_mark(container) == mark
