"""User-data as a cloud node would get it."""

from ruamel.yaml import YAML

import gpupool as gp
from gpupool.clouds.context import LocatedGroup
from gpupool.node.cloud_config import Watch, cloud_config
from gpupool.placement import place
from gpupool.util.keys import ssh_key


def setup_script(image=None, **pool):
    spec = gp.PoolSpec(image=image, **{"cloud": "aws", "gpu": "t4", **pool})
    placed = place(gp.ClusterSpec(pools={"a": spec})).pools[0]
    return LocatedGroup(placed, placed.groups[0], None, placed.machines[0], spec.nodes > 1, None).setup


def user_data(image=None, **pool):
    watch = Watch(pool.get("cloud", "aws"))
    return cloud_config(setup_script(image, **pool), watch.to_json(), [ssh_key("s", "client")[1]], ssh_key("s", "host"))


def files_in(text):
    return {each["path"]: each["content"] for each in YAML(typ="safe").load(text)["write_files"]}
