"""Definitions as people write them, and the one message that a bad one gets."""

import json

import jsonschema
import pytest
from ruamel.yaml import YAML

import gpupool as gp
from gpupool.spec.pool import MAX_NODES
from gpupool.spec.schema import json_schema
from gpupool.util.units import parse_duration, parse_size, show_duration
from tests.provision import REPOSITORY
from tests.support.commands import gpupool

PLAIN = """\
# A comment
idle_timeout: 30m
x-shared: &shared
  cloud: aws
  memory: 48GB
pools:
  train:
    <<: *shared
    gpu: h100:8  # another
    image: {python: 3.10, ubuntu: 22.04, cuda: {version: 12.8}, env: {NO: no, ZERO: 1.10}}
"""


def load(project, text, encoding="utf-8"):
    (project / "s.yaml").write_bytes(text if isinstance(text, bytes) else text.encode(encoding))
    return gp.Stack("s.yaml").placement.spec


def pool(*lines, top=""):
    return top + "pools:\n  a:\n" + "".join(f"    {line}\n" for line in lines)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_ordinary_files_just_work(project, encoding, newline):
    text = PLAIN.replace("h100", "H100").replace("30m", "30 min").replace("48GB", "48 GiB").replace("\n", newline)
    spec = load(project, text, encoding)
    train = spec.pools["train"]
    assert spec == load(project, PLAIN) == gp.ClusterSpec(**spec.to_data())
    assert (spec.idle_timeout, train.memory, train.gpu, train.gpus_per_node) == (1800, 48, "h100", 8)
    assert (train.image.python, train.image.env) == ("3.10", {"NO": "no", "ZERO": "1.10"})


BOMB = "x-0: &0 [a, a, a, a, a, a, a, a]\n" + "".join(f"x-{n + 1}: &{n + 1} [{f'*{n}, ' * 8}]\n" for n in range(9))


@pytest.mark.parametrize(
    ("text", "line", "said"),
    [
        (pool("cloud: aws", "nodse: 2"), 4, "pools.a.nodse: unknown key. Did you mean nodes?"),
        (pool("nodes: 1", "nodes: 2"), 4, "the key 'nodes' is also on line 3"),
        (pool("nodes: two"), 3, "'two' should be a number, or a range such as 0..4"),
        (pool("nodes: 0"), 3, "0 should be 1 or more, or a range"),
        (pool("cloud: aws", "nodes: 1000000"), 4, f"a stack holds {MAX_NODES:,}. Use several stacks"),
        (pool("nodes: 65"), 3, "too many for one machine"),
        (pool("cloud: azure"), 3, "'azure' should be 'local', 'ssh', 'slurm', 'aws' or 'gcp'"),
        (pool("gpu: h10"), 3, "'h10' is not a known GPU. Did you mean h100?"),
        (pool("gpu: h100:many"), 3, "should be a type and a count"),
        (pool("gpu: h100:8", "gpus_per_node: 4"), 3, "disagrees with gpus_per_node"),
        (pool("cloud: aws", "gpu: h100:16"), 4, "no aws machine has 16 x h100. The largest is p5.48xlarge"),
        (pool("cloud: aws", "memory: lots"), 4, "'lots' is not a size"),
        (pool("cloud: gcp", "gpu: a10"), 4, "gcp has no a10g"),
        (
            pool("cloud: gcp", "gpu: a100-80gb", "regions: [syd]"),
            5,
            "syd (australia-southeast1) has no 1 x a100-80gb. These do: asia-southeast1, ",
        ),
        (pool("cloud: aws", "regions: [us-east1]"), 4, "Did you mean us-east-1?"),
        (
            pool("cloud: gcp", "gpu: b200", "capacity: on-demand"),
            5,
            "does not sell 1 x b200 as on-demand. Use spot, flex-start or reserved",
        ),
        (pool("cloud: aws", "machine_type: g5g.xlarge"), 4, "it has Arm CPUs"),
        (pool("cloud: aws", "capacity: reserved"), 4, "Add `reservation:`"),
        (pool("cloud: aws", "reservation: create"), 4, "Set `reserve_for`, `ttl` or `budget`"),
        (pool("cloud: aws", "machine_type: x9.huge", top="budget: 5\n"), 1, "needs known prices"),
        (pool("regions: [ams]"), 3, "needs `cloud: aws or gcp`"),
        (pool("cloud: ssh"), 2, "an ssh pool needs them"),
        (pool("cloud: ssh", "hosts: [a, -oProxyCommand=x]"), 4, "is not an SSH address"),
        (pool("cloud: ssh", "hosts: [me@a, you@a]"), 1, "two nodes called a-a"),
        (pool("image: missing.yaml"), 3, "is neither a file nor a saved environment"),
        (pool("image:", "  cuda: {version: 12.10}"), 4, "'12.10' is not a known CUDA release"),
        (pool("image:", "  apt: [cuda-toolkit-12-8]"), 4, "libraries: [cublas, cudnn, nccl]"),
        (
            pool("image:", "  pip: ['-i https://me:hunter2@example.com/simple']"),
            4,
            "'-i https://***@example.com/simple' holds a credential",
        ),
        (pool(top="ttl: 12\n"), 1, "'12' is not a duration. Give a unit"),
        (pool(top="version: 2\n"), 1, "version: '2' should be less than or equal to 1"),
        (pool("nodes:\u00a02"), 3, "has a no-break space"),
        ("pools:\n\ta: 1\n", 2, "is not valid YAML"),
        ("pools: !!python/object/apply:os.system [x]\n", 1, "means nothing here"),
        ("- a\n", 1, "should be a mapping"),
        ("", 1, "pools: is missing"),
        (b"pools:\n  caf\xe9: {}\n", 2, "Save it as UTF-8"),
        ("pools: {}".encode("utf-16-le"), 1, "Save it as UTF-8"),
        (BOMB, 1, "expands to over 50,000 values"),
        ("pools: &a {b: *a}\n", 1, "20 levels"),
    ],
)
def test_a_bad_definition_gets_its_file_line_value_and_remedy(project, text, line, said):
    with pytest.raises(gp.SpecError) as caught:
        load(project, text)
    assert str(caught.value).startswith(f"s.yaml:{line}: ") and said in str(caught.value)
    assert "\n" not in str(caught.value)


def test_the_command_exits_2_with_one_line(project):
    (project / "image.yaml").write_text("\npips: [torch]\n")
    (project / "s.yaml").write_text(pool("image: image.yaml"))
    assert gpupool("up", "s.yaml", code=2).stderr == "gpupool: image.yaml:2: pips: unknown key. Did you mean pip?\n"
    (project / "s.yaml").write_text("#" * 200_000)
    assert "over the limit of 128 KiB" in gpupool("plan", "s.yaml", code=2).stderr
    assert "There is no stacks/other.yaml" in gpupool("plan", "other", code=2).stderr


def test_models_raise_spec_errors():
    with pytest.raises(gp.SpecError, match=r"pools\.a\.nodes: -1 should be greater"):
        gp.ClusterSpec(pools={"a": {"nodes": -1}})
    with pytest.raises(gp.SpecError, match="In code, quote it"):
        gp.ImageSpec(python=3.10)


def test_units():
    assert [parse_duration(each) for each in ("90s", "1h30m", "2 Days", "1.5 h", 5)] == [90, 5400, 172800, 5400, 5]
    assert [parse_size(each) for each in ("512MB", "48g", "1 TiB", 16)] == [0.5, 48, 1024, 16]
    assert [show_duration(each) for each in (0.25, 90, 3600, 93784)] == ["0.25s", "1m 30s", "1h", "1d 2h"]


def test_requirement_and_environment_files_are_read(project):
    (project / "requirements.txt").write_text("# pins\nnumpy==2.0 \\\n  --hash=sha256:00\n\ntorch  # why\n")
    (project / "environment.yml").write_text("name: x\ndependencies: [python=3.10, {pip: [rich]}]\n")
    assert gp.ImageSpec(pip="requirements.txt").pip == ["numpy==2.0 --hash=sha256:00", "torch"]
    saved = gp.create_software_environment("mine", conda="environment.yml", gpu_enabled=True)
    assert (saved.conda.dependencies, saved.conda.pip) == (["python=3.10"], ["rich"])
    assert gp.PoolSpec(image="mine").image == saved


@pytest.mark.parametrize(
    "path", [*REPOSITORY.glob("stacks/*.yaml"), *REPOSITORY.glob("images/*.yaml")], ids=lambda p: p.name
)
def test_the_schema_accepts_every_ready_file_and_no_unknown_key(path):
    schema, data = json_schema(image=path.parent.name == "images"), YAML(typ="safe").load(path)
    jsonschema.validate(data, schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({**data, "nodse": 1}, schema)


def test_the_starter_files_are_the_ready_ones():
    starter = REPOSITORY / "src" / "gpupool" / "starter"
    files = [path for path in starter.glob("*/*") if path.is_file()]
    assert len(files) == 5
    assert all(path.read_text() == (REPOSITORY / path.relative_to(starter)).read_text() for path in files)
    assert json.loads(gpupool("schema").stdout) == json_schema()
