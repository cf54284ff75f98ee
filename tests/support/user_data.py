"""User-data as a cloud node would get it."""

from ruamel.yaml import YAML

import gpupool as gp
from gpupool.images.user_data import Watch, render_cloud_init, render_setup
from gpupool.keys import ssh_key
from gpupool.placement import place


def user_data(image=None, **pool):
    spec = gp.PoolSpec(image=image, **{"cloud": "aws", "gpu": "t4", **pool})
    machine = place(gp.ClusterSpec(pools={"a": spec})).pools[0].machines[0]
    setup = render_setup(spec.image, machine, bool(spec.machine_image))
    return render_cloud_init(setup, Watch(spec.cloud), ssh_key("s", "client")[1], ssh_key("s", "host"))


def files_in(text):
    return {each["path"]: each["content"] for each in YAML(typ="safe").load(text)["write_files"]}
