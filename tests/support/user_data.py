"""User-data as a cloud node would get it."""

from ruamel.yaml import YAML

import gpupool as gp
from gpupool.clouds.context import Placed
from gpupool.images.user_data import Watch, render_cloud_init
from gpupool.keys import ssh_key
from gpupool.placement import place


def setup_script(image=None, **pool):
    spec = gp.PoolSpec(image=image, **{"cloud": "aws", "gpu": "t4", **pool})
    placed = place(gp.ClusterSpec(pools={"a": spec})).pools[0]
    return Placed(placed, placed.groups[0], None, placed.machines[0], spec.nodes > 1, None).setup


def user_data(image=None, **pool):
    watch = Watch(pool.get("cloud", "aws"))
    return render_cloud_init(setup_script(image, **pool), watch, ssh_key("s", "client")[1], ssh_key("s", "host"))


def files_in(text):
    return {each["path"]: each["content"] for each in YAML(typ="safe").load(text)["write_files"]}
