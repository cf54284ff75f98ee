"""User-data as a cloud node would get it."""

from ruamel.yaml import YAML

import gpupool as gp
from gpupool.clouds.context import LocatedGroup
from gpupool.images.user_data import Watch, render_cloud_init
from gpupool.placement import place
from gpupool.util.keys import ssh_key


def setup_script(image=None, **pool):
    spec = gp.PoolSpec(image=image, **{"cloud": "aws", "gpu": "t4", **pool})
    placed = place(gp.ClusterSpec(pools={"a": spec})).pools[0]
    return LocatedGroup(placed, placed.groups[0], None, placed.machines[0], spec.nodes > 1, None).setup


def user_data(image=None, **pool):
    watch = Watch(pool.get("cloud", "aws"))
    return render_cloud_init(setup_script(image, **pool), watch, ssh_key("s", "client")[1], ssh_key("s", "host"))


def files_in(text):
    return {each["path"]: each["content"] for each in YAML(typ="safe").load(text)["write_files"]}
