"""Volumes in definitions, inventories and plans, with no cloud and no engine."""

import json
import re
from pathlib import Path

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpupool as gp
from gpupool.clouds.volumes import bucket_name
from gpupool.doctor.live import trial_of
from gpupool.doctor.redaction import Redactor
from gpupool.placement.volumes import stack_key
from gpupool.protocol.inventory import Volume
from gpupool.spec.schema import json_schema
from gpupool.stack.declared import declared_inventory
from gpupool.stack.plan import Plan
from gpupool.stack.plan_volumes import PlannedVolumes
from gpupool.stack.volumes import ensure_bucket, remove_bucket_if_empty, volumes_of
from tests.support.commands import gpupool

POOLS = {
    "local": {},
    "ssh": {"cloud": "ssh", "hosts": ["me@gpu1:2222", "gpu2"]},
    "aws": {"cloud": "aws", "gpu": "l4", "regions": "eu-central-1"},
    "gcp": {"cloud": "gcp", "gpu": "l4", "regions": "us-east4"},
}

pytestmark = pytest.mark.usefixtures("project")


def spec_of(volumes, *kinds, **more):
    return gp.ClusterSpec(pools={f"on-{kind}": POOLS[kind] for kind in kinds or ["local"]}, volumes=volumes, **more)


def stack_of(volumes, *kinds, name="lab", local=False):
    return gp.Stack(name, spec_of(volumes, *kinds), local=local)


def declared(stack):
    return declared_inventory(stack.name, stack.placement)


def planned(volumes, *kinds):
    (volume,) = stack_of(volumes, *kinds).plan(offline=True).to_data()["volumes"]
    return volume


@pytest.mark.parametrize(
    ("written", "read"),
    [
        (None, "auto"),
        ("", "auto"),
        ("Auto", "auto"),
        ("s3://lab-data/corpus/v=2/", "s3://lab-data/corpus/v=2"),
        ("gs://lab-data", "gs://lab-data"),
        ("/mnt/my data/", "/mnt/my data"),
        ("~/data", "~/data"),
        (Path("/mnt/data"), "/mnt/data"),
    ],
)
def test_each_way_to_write_a_place(written, read):
    spec = spec_of({"a": written})
    assert spec.volumes == gp.ClusterSpec(**spec.to_data()).volumes == {"a": read}


@pytest.mark.parametrize(
    ("volumes", "error"),
    [
        ({"Models": None}, "volumes.Models: 'Models' is not a volume's name. Use 1 to 63 lower-case"),
        ({"-a": None}, "start with a letter or a digit"),
        ({"a/b": None}, "is not a volume's name"),
        ({"a" * 64: None}, "is not a volume's name"),
        ({f"v{number}": None for number in range(17)}, "volumes: 17 are too many: a stack has 16. Use folders"),
        (["a"], "should be a mapping"),
        ({"a": "data/x"}, "volumes.a: 'data/x' is a relative path, which means nothing on a node. Write auto, s3://"),
        ({"a": "az://box/x"}, "has a scheme that gpupool does not know. Write auto, s3://"),
        ({"a": "s3://"}, "names no bucket"),
        ({"a": "s3://Lab/x"}, "names no bucket"),
        ({"a": "s3://lab/a//b"}, "has // in it"),
        ({"a": "gs://lab/a/../b"}, "has . or .. in it"),
        ({"a": "s3://lab/*"}, "has '*' in its prefix"),
        ({"a": 'gs://lab/a"b'}, "has '\"' in its prefix"),
        ({"a": "s3://lab/" + "x" * 201}, "has a prefix of 201 characters. Use at most 200"),
        ({"a": "s3://gpupool-0123456789ab/x"}, "which `down` deletes"),
        ({"a": "/mnt/../etc"}, "has . or .. in it"),
        ({"a": "/mnt/a\nb"}, "holds a control character"),
        ({"a": "/"}, "is a whole disk or home"),
        ({"a": "~/"}, "is a whole disk or home"),
        ({"a": "~bob/data"}, "Start it with / or ~/"),
        ({"a": "s3://lab/x/y", "b": "s3://lab/x"}, "volumes.a: s3://lab/x/y lies inside the volume b"),
        ({"a": "/mnt/x", "b": "/mnt/x/"}, "volumes.b: /mnt/x is the same place as the volume a"),
    ],
)
def test_a_bad_volume_gets_its_cause_and_remedy(volumes, error):
    with pytest.raises(gp.SpecError, match=re.escape(error)):
        spec_of(volumes)


def test_places_that_only_start_alike_are_apart():
    assert len(spec_of({"a": "s3://lab/x", "b": "s3://lab/x2", "c": "gs://lab/x"}).volumes) == 3


def test_a_volume_may_not_hold_the_stacks_results():
    with pytest.raises(gp.SpecError, match="volumes.a: s3://lab holds the stack's `storage`"):
        spec_of({"a": "s3://lab"}, "aws", storage="s3://lab/results")


def test_a_volume_may_not_hold_a_cache():
    with pytest.raises(gp.SpecError, match="volumes.a: /mnt/x holds the `cache` of pool p"):
        gp.ClusterSpec(pools={"p": {"cache": "/mnt/x/cache"}}, volumes={"a": "/mnt/x"})


def test_a_relative_cache_is_refused():
    with pytest.raises(gp.SpecError, match="cache: 'scratch' is not a path that nodes can find"):
        gp.PoolSpec(cache="scratch")


def test_a_mistake_in_a_file_names_its_line(project):
    (project / "lab.yaml").write_text("pools: {a: {}}\nvolumes:\n  models:\n  corpus: ./corpus\n")
    with pytest.raises(gp.SpecError, match=r"lab.yaml:4.*volumes.corpus"):
        gp.ClusterSpec.load("lab.yaml")


def test_the_schema_takes_an_empty_place():
    jsonschema.validate({"pools": {"a": {}}, "volumes": {"models": None}}, json_schema())


def test_the_inventory_has_a_pools_cache():
    (pool,) = declared(gp.Stack("lab", gp.ClusterSpec(pools={"a": {"cache": "/nvme/", "cache_size": "1TB"}}))).pools
    assert (pool.cache, pool.cache_gib) == ("/nvme", 1024)


@pytest.mark.parametrize(
    ("kinds", "url", "region", "kept_on"),
    [
        (["local", "ssh", "aws", "gcp"], "s3://gpupool-volumes-lab-ACCOUNT/a/", "eu-central-1", "aws"),
        (["gcp", "aws"], "gs://gpupool-volumes-lab-ACCOUNT/a/", "us-east4", "gcp"),
        (["local", "ssh"], ".gpupool/volumes/lab/a", None, "ssh"),
        (["local"], "{home}/volumes/lab/a", None, "local"),
    ],
)
def test_an_auto_volume_lives_in_one_place(project, kinds, url, region, kept_on):
    expected = Volume(url=url.format(home=project.parent / "home"), region=region, kept_on=kept_on)
    assert declared(stack_of({"a": None}, *kinds)).volumes == {"a": expected}


def test_a_place_of_the_users_own_is_kept_on_no_pool():
    volumes = volumes_of(stack_of({"a": "s3://lab/x", "b": "/mnt/x", "c": "~/x"}, "ssh"))
    assert volumes == {"a": Volume(url="s3://lab/x/"), "b": Volume(url="/mnt/x"), "c": Volume(url="x")}


def test_the_name_of_a_volumes_bucket_never_changes():
    assert bucket_name(stack_key("lab"), "123456789012") == "gpupool-volumes-lab-8ea41f6b4ddc"


@given(st.from_regex(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,79}", fullmatch=True) | st.sampled_from(["my-google", "g00gle"]))
def test_any_stack_has_a_bucket_name_that_both_clouds_take(stack):
    name = bucket_name(stack_key(stack), "my-project")
    assert re.fullmatch("[a-z][a-z0-9-]{1,61}[a-z0-9]", name) and not re.search("g[o0]{2}gle", name)


@pytest.mark.parametrize("stack", ["lab", "My_Lab", "lab.local", "google", "x" * 80])
def test_a_key_stands_for_its_stack(stack):
    assert stack_key(stack_key(stack)) == stack_key(stack)


def test_stacks_whose_names_look_alike_have_keys_of_their_own():
    assert len({stack_key(name) for name in ["lab", "Lab", "lab.local", "lab-local", "lab_local"]}) == 5


@pytest.mark.parametrize("kind", ["local", "ssh", "aws"])
def test_a_rehearsal_shares_no_volume_with_the_real_stack(project, kind):
    places = {"a": "auto", "b": "s3://lab/x", "c": "/mnt/x"}
    real = {volume.url for volume in declared(stack_of(places, kind)).volumes.values()}
    rehearsed = volumes_of(stack_of(places, kind, local=True))
    assert {name: volume.kept_on for name, volume in rehearsed.items()} == dict.fromkeys(places, "local")
    assert not real & {volume.url for volume in rehearsed.values()}


def test_a_rehearsals_plan_says_which_places_it_leaves_alone():
    text = str(stack_of({"a": "auto", "b": "s3://lab/x"}, "aws", local=True).plan(offline=True))
    assert re.findall("leaves (.*) alone", text) == ["s3://lab/x"]


def test_the_plan_shows_where_a_volume_lives_and_its_price():
    text = str(stack_of({"models": None}, "aws").plan(offline=True))
    assert "models: s3://gpupool-volumes-lab-ACCOUNT/models/ in eu-central-1, $0.0245 a GB-month\n" in text
    assert "Storage is outside `budget`" in text


def test_a_folder_on_a_host_is_free():
    text = str(stack_of({"models": None}, "ssh").plan(offline=True))
    assert "models: ~/.gpupool/volumes/lab/models on gpu1, free" in text and "budget" not in text


def test_the_price_of_a_bucket_in_an_unknown_region_is_an_estimate():
    assert "$0.020 a GB-month (estimate)" in str(stack_of({"a": "gs://lab"}, "gcp").plan(offline=True))


def test_the_plans_json_has_the_volumes(project):
    (project / "lab.yaml").write_text(json.dumps(spec_of({"a": None}, "gcp").to_data()))
    (volume,) = json.loads(gpupool("plan", "lab.yaml", "--offline", "--json").stdout)["volumes"]
    assert (volume["name"], volume["region"], volume["usd_per_gb_month"]) == ("a", "us-east4", 0.023)


@pytest.mark.parametrize(
    ("place", "kinds", "warned"),
    [
        ("auto", ["aws"], []),
        ("auto", ["local", "ssh", "aws", "gcp"], ["on-local", "on-ssh", "on-gcp"]),
        ("auto", ["local", "ssh"], ["on-local"]),
        ("gs://lab/x", ["aws", "gcp"], ["on-aws"]),
        ("/mnt/x", ["local", "ssh", "aws"], ["on-aws"]),
    ],
)
def test_the_plan_warns_of_each_pool_that_cannot_reach_a_volume(place, kinds, warned):
    assert re.findall(r"Warning: Pool (\S+)", str(stack_of({"a": place}, *kinds).plan(offline=True))) == warned


def test_the_plan_notes_nodes_outside_the_buckets_region():
    far = PlannedVolumes({"a": Volume(url="s3://lab/x/", region="us-west-2")})
    text = str(Plan("lab", stack_of({"a": "s3://lab/x"}, "aws").placement, volumes=far))
    assert "Pool on-aws has nodes in eu-central-1: traffic between regions is billed" in text
    assert planned({"a": None}, "aws")["notes"] == []


def test_the_plan_says_that_a_volume_that_moves_leaves_its_files():
    moved = PlannedVolumes({"a": Volume(url="/mnt/new")}, before={"a": Volume(url="/mnt/old")})
    text = str(Plan("lab", stack_of({"a": "/mnt/new"}).placement, volumes=moved))
    assert "Until now it is /mnt/old. The files there stay" in text


def test_a_local_volume_that_the_definition_has_dropped_can_still_be_found():
    old = volumes_of(stack_of({"old": None}))["old"]
    Path(old.url).mkdir(parents=True)
    assert volumes_of(stack_of({}))["old"] == old


def test_a_folder_has_no_bucket_to_make_or_remove():
    stack = stack_of({"a": None})
    volume = volumes_of(stack)["a"]
    assert ensure_bucket(stack, volume) == volume and not remove_bucket_if_empty(stack, volume)


def test_a_trial_makes_no_volume_that_would_outlive_it():
    assert trial_of(spec_of({"a": None, "b": "s3://lab/x"}, "aws")).volumes == {"b": "s3://lab/x"}


def test_a_report_hides_the_places_of_volumes():
    redact = Redactor(spec_of({"a": "s3://lab-corpus/x", "b": "/mnt/patients"}))
    assert redact("lab-corpus and /mnt/patients/a") == "*** and ***/a"
