"""Every kind of pool is behind `Provider`, and only its own package and data know its name."""

import ast
import subprocess
import sys
import typing
from pathlib import Path

import pytest

import gpupool as gp
from gpupool.catalog.kinds import CLOUDS, KINDS, KindName, cloud_selling
from gpupool.clouds.cloud_provider import CloudProvider
from gpupool.clouds.location import Scope
from gpupool.clouds.provider import account_for, provider_for
from gpupool.placement import place
from gpupool.protocol.inventory import Inventory, Keys, Node, Pool
from gpupool.stack.accounts import Accounts
from gpupool.stack.journal import JournalEntry

PACKAGE = Path(gp.__file__).parent
# The list of the kinds, and the one file that a node runs with nothing of gpupool's beside it.
EXEMPT = {"catalog/kinds.py", "node/watchdog.py"}


def branches_on(name, source):
    """The lines on which code compares something with a name, or looks something up by it."""
    operands = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Compare):
            operands += [node.left, *node.comparators]
        elif isinstance(node, ast.Dict):
            operands += node.keys
        elif isinstance(node, ast.Subscript):
            operands.append(node.slice)
        elif isinstance(node, ast.MatchValue):
            operands.append(node.value)
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", None) in ("get", "startswith"):
            operands += node.args
    values = [value for operand in operands for value in getattr(operand, "elts", [operand])]
    return sorted(value.lineno for value in values if isinstance(value, ast.Constant) and value.value == name)


def modules_outside(name):
    """The source of each module that is neither a kind's own package nor its data, by path."""
    paths = {path.relative_to(PACKAGE).as_posix(): path for path in PACKAGE.rglob("*.py")}
    own = (f"clouds/{name}/", f"catalog/{name}.py")
    return {
        shown: path.read_text() for shown, path in paths.items() if shown not in EXEMPT and not shown.startswith(own)
    }


@pytest.mark.parametrize(
    "source",
    [
        'cloud == "aws"',
        'cloud not in ("gcp", "aws")',
        '{"aws": 1}[cloud]',
        'storage["aws"]',
        'storage.get("aws")',
        'match cloud:\n case "aws": pass',
    ],
)
def test_each_way_to_branch_on_a_name_is_seen(source):
    assert branches_on("aws", source) and not branches_on("ssh", source)


@pytest.mark.parametrize("name", KINDS)
def test_no_other_module_branches_on_the_name_of_a_kind(name):
    suspects = {path: source for path, source in modules_outside(name).items() if f'"{name}"' in source}
    assert [f"{path}:{line}" for path, source in suspects.items() for line in branches_on(name, source)] == []


def test_the_type_of_the_cloud_key_lists_every_kind():
    assert typing.get_args(KindName) == tuple(KINDS)


@pytest.mark.parametrize("name", KINDS)
def test_every_kind_has_a_provider(name):
    provider = provider_for(name)
    assert provider.kind is KINDS[name] and isinstance(provider, CloudProvider) == (name in CLOUDS)


def test_finding_a_clouds_provider_imports_no_sdk():
    code = f"""
import sys
from gpupool.clouds.provider import provider_for
needed = [module for name in {list(CLOUDS)} for module in provider_for(name).required_modules]
print([module for module in [*needed, "pulumi"] if module in sys.modules])
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def test_an_unknown_kind_is_refused_with_the_nearest():
    with pytest.raises(gp.SpecError, match="'awz' is not a kind of pool. Did you mean aws"):
        provider_for("awz")


def test_a_cloud_whose_extra_is_missing_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "pulumi_gcp", None)
    with pytest.raises(gp.SpecError, match=r"pip install 'gpupool\[gcp\]'"):
        account_for("gcp")


@pytest.mark.parametrize("name", CLOUDS)
def test_the_name_of_a_machine_type_tells_its_cloud(name):
    assert {cloud_selling(machine.name).name for machine in CLOUDS[name].machines()} == {name}


def test_a_stack_is_looked_for_in_the_region_or_the_project_of_each_node():
    on_gcp = Node(name="b-0", root="/", region="us-central1", instance_id="projects/lab/zones/z/instances/b-0")
    pools = [
        Pool(name="a", cloud="aws", nodes=[Node(name="a-0", root="/", region="us-east-2", instance_id="i-1")]),
        Pool(name="b", cloud="gcp", nodes=[on_gcp]),
        Pool(name="c", cloud="ssh", nodes=[Node(name="c-0", root="/", host="gpu1")]),
    ]
    inventory = Inventory(name="lab", id="0123456789ab", pools=pools, keys=Keys(client="", link=""))
    assert Accounts.of(inventory).scopes == [Scope("aws", "us-east-2"), Scope("gcp", "lab")]


def test_local_pools_share_out_the_gpus_and_one_with_devices_counts_in_its_own_list(project):
    pools = {"a": {"nodes": 2, "gpus_per_node": 2}, "b": {"nodes": 2, "devices": [6, 7]}, "c": {"gpus_per_node": 1}}
    nodes = provider_for("local").describe_nodes("0123456789ab", place(gp.ClusterSpec(pools=pools)).pools)
    firsts = {name: node["first_device"] for name, node in nodes.items()}
    assert firsts == {"a-0": 0, "a-1": 2, "b-0": 0, "b-1": 1, "c-0": 4}


def test_a_journal_of_format_1_opens():
    stored = {"format": 1, "engine": [42, 1.5], "places": [["aws", "us-east-2"]], "tried": [["gcp", None]]}
    entry = JournalEntry.model_validate(stored)
    assert [(scope.project, scope.region) for scope in entry.places + entry.tried] == [
        (None, "us-east-2"),
        (None, None),
    ]
    assert entry.engine == (42, 1.5) and not entry.destroying
