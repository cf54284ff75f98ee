"""Baked images in the emulated accounts, and a package index for the emulated hosts."""

import base64
import contextlib
import json
import re
from pathlib import Path

import gpupool as gp
from gpupool.placement import place
from gpupool.stack.images.blueprint import Blueprint
from tests.provision.wheels import TRAINING_WHEELS, WHEELS
from tests.support.clouds import definition
from tests.support.containers import serving
from tests.support.fleet import GATEWAY


def blueprint_of(spec):
    pool = place(spec).pools[0]
    return Blueprint(pool.name, pool.spec, pool.machines[0])


def write_stack(cloud, name="lab", limits=None, **pool):
    """Write stacks/NAME.yaml, and return its definition."""
    spec = definition(cloud, limits, **pool)
    Path("stacks").mkdir(exist_ok=True)
    Path("stacks", f"{name}.yaml").write_text(json.dumps(spec.to_data()))
    return spec


def baked_images(cloud):
    """The name of each copy that the account has."""
    return sorted(each.rpartition("/")[2] for each in cloud.leftovers() if "images/" in each)


def all_but_images(cloud):
    return [each for each in cloud.leftovers() if "images/" not in each and not each.startswith("snap-")]


def bake_elsewhere(cloud, spec, region="us-east-2"):
    """Put a definition's image in the account, as a colleague's bake would. No host can boot from it."""
    name = blueprint_of(spec).name
    if cloud.name == "gcp":
        facts = {"status": "READY", "diskSizeGb": "100", "archiveSizeBytes": str(12 << 30)}
        body = {"name": name, "guestOsFeatures": [{"type": "GVNIC"}], **facts}
        cloud.compute.insert("projects/my-project/global/images", body)
        return name
    ec2 = cloud.client("ec2", region)
    disk = {"DeviceName": "/dev/sda1", "Ebs": {"VolumeSize": 100, "DeleteOnTermination": True}}
    shape = {
        "InstanceType": "m6i.large",
        "Placement": {"AvailabilityZone": f"{region}a"},
        "BlockDeviceMappings": [disk],
    }
    (builder,) = ec2.run_instances(ImageId=cloud.ec2.image(region, "stock"), MinCount=1, MaxCount=1, **shape)[
        "Instances"
    ]
    ec2.create_image(InstanceId=builder["InstanceId"], Name=name, NoReboot=True)
    cloud.terminate(builder["InstanceId"])
    return name


@contextlib.contextmanager
def package_index(folder, login=None):
    """An index of the tests' wheels, torch among them, for the hosts. Gives its URL, and the paths asked for."""
    for wheel in [*WHEELS.glob("*.whl"), *TRAINING_WHEELS.glob("*.whl")]:
        link = folder / re.sub(r"[_.]", "-", wheel.name.split("-")[0].lower()) / wheel.name
        link.parent.mkdir(parents=True, exist_ok=True)
        if not link.exists():
            link.symlink_to(wheel)
    authorization = login and f"Basic {base64.b64encode(login.encode()).decode()}"
    with serving(folder, authorization, GATEWAY, port=8080) as (url, asked):
        yield (url.replace("//", f"//{login}@") if login else url), asked


def ddp_step():
    """A job of two ranks that needs only torch. Each gives its gradient, and whether torch is the node's own."""

    @gp.distributed(gpus=2)
    def train():
        import torch

        torch.distributed.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
        model(torch.tensor([[torch.distributed.get_rank() + 1.0]])).backward()
        return model.module.weight.grad.item(), torch.__file__.startswith("/var/lib/gpupool/node/envs/")

    return train
