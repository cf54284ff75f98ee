"""Cloud pools that size themselves, seen from the cloud's side."""

import contextlib
import copy
import json
import threading
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import pytest
from botocore.exceptions import ClientError

from gpupool.clouds.tags import LAUNCH_TAG
from tests.emulators.gcp_discovery import Refusal
from tests.emulators.gcp_rules import capacity_of
from tests.support.processes import having, wait_for

LAUNCH = {"aws": "ec2:RunInstances", "gcp": "compute.instances.bulkInsert"}
NODE_ROOT = "/var/lib/gpupool/node"


def launched(cloud):
    """The running instances that a head has launched."""
    return [each for each in cloud.instances() if LAUNCH_TAG in each.tags]


def head_of(cloud):
    (head,) = [each for each in cloud.instances() if LAUNCH_TAG not in each.tags]
    return head


def capacities(cloud):
    """The kind of capacity of each launched instance."""
    if cloud.name == "gcp":
        return [capacity_of(each.raw) for each in launched(cloud)]
    return ["spot" if cloud.ec2.is_spot(each.raw) else "on-demand" for each in launched(cloud)]


def set_stock(cloud, **most):
    """Limit how many instances of a kind of capacity the cloud holds at once."""
    (cloud.compute if cloud.name == "gcp" else cloud.ec2).stock.update(most)


def host_of(fleet, instance):
    return wait_for(lambda: fleet.hosts.get((instance.id, instance.private_ip)), what=f"{instance.id} to boot")


def having_file(fleet, name):
    """The launched instances on whose disk a file is."""
    hosts = [host for each in launched(fleet.cloud) if (host := fleet.hosts.get((each.id, each.private_ip)))]
    return [host.instance for host in hosts if (host.written / name.lstrip("/")).exists()]


def agents_on(host):
    return having("gpupool.node.agent", psutil.Process(host.process.pid).children(recursive=True))


@contextlib.contextmanager
def showing_logs(fleet):
    """If the block fails, print each agent's log. They are copied all along, since a host's disk goes with it."""
    logs, over = {}, threading.Event()

    def copy_logs():
        for host in list(fleet.hosts.values()):
            with contextlib.suppress(OSError):
                logs[host.instance.id] = Path(f"{host.written}{NODE_ROOT}/agent.log").read_text()

    def keep_copying():
        while not over.wait(1):
            copy_logs()

    threading.Thread(target=keep_copying, daemon=True).start()
    try:
        yield
    except BaseException:
        copy_logs()
        for instance, log in list(logs.items()):
            print(f"The agent of {instance}:\n{log[-6000:]}")
        raise
    finally:
        over.set()


def _check_rights_on_aws(aws):
    head, (node,) = head_of(aws), launched(aws)
    region = head.zone[:-1]
    tags = [{"ResourceType": "instance", "Tags": [{"Key": key, "Value": value} for key, value in node.tags.items()]}]
    launch = {
        **{"ImageId": node.raw["ImageId"], "InstanceType": node.machine_type, "MinCount": 1, "MaxCount": 1},
        **{"Placement": {"AvailabilityZone": node.zone}, "TagSpecifications": tags},
        "SubnetId": node.raw["NetworkInterface.1.SubnetId"],
    }
    as_head, as_node = (aws.client("ec2", region, key=each.id) for each in (head, node))
    (secret,) = aws.client("secretsmanager", region).list_secrets()["SecretList"]
    for request in [
        lambda: as_head.terminate_instances(InstanceIds=[head.id]),
        lambda: as_head.run_instances(**launch | {"TagSpecifications": []}),
        lambda: as_head.run_instances(**launch | {"InstanceType": "p5.48xlarge"}),
        lambda: as_head.run_instances(**launch | {"SubnetId": "subnet-0123456789abcdef0"}),
        lambda: as_head.run_instances(**launch, IamInstanceProfile={"Name": head.raw["IamInstanceProfile.Name"]}),
        lambda: as_node.run_instances(**launch),
        lambda: as_node.terminate_instances(InstanceIds=[head.id]),
        lambda: as_node.create_tags(Resources=[head.id], Tags=[{"Key": LAUNCH_TAG, "Value": "x"}]),
        lambda: aws.client("secretsmanager", region, key=node.id).get_secret_value(SecretId=secret["ARN"]),
    ]:
        with pytest.raises(ClientError, match="not authorized"):
            request()


def _check_rights_on_gcp(gcp):
    head, (node,) = head_of(gcp), launched(gcp)
    (launch,) = [each for each in gcp.requests if each.action == "compute.instances.bulkInsert"]
    as_itself = copy.deepcopy(launch.body)
    as_itself["instanceProperties"]["serviceAccounts"] = head.raw["serviceAccounts"]
    (secret,) = gcp.secrets.secrets
    for sender, verb, path, body in [
        (head, "POST", launch.path, {**launch.body, "perInstanceProperties": {"other": {}}}),
        (head, "POST", launch.path, as_itself),
        (node, "POST", launch.path, launch.body),
        (node, "DELETE", f"/compute/v1/{head.id}", None),
        (node, "GET", f"/v1/{secret}/versions/latest:access", None),
    ]:
        headers = {"Authorization": f"Bearer account:{sender.raw['serviceAccounts'][0]['email']}"}
        with pytest.raises(Refusal, match="Required .* permission"):
            gcp.serve(verb, urlsplit(path), headers, json.dumps(body).encode() if body else b"")
    assert not gcp.iam.allows(head.raw["serviceAccounts"][0]["email"], "compute.instances.delete", f"{head.id}-other")


def check_rights(cloud):
    """The head can launch and end only its pool's nodes, and its one node has none of the head's rights."""
    seen = len(cloud.requests)
    {"aws": _check_rights_on_aws, "gcp": _check_rights_on_gcp}[cloud.name](cloud)
    cloud.requests[seen:] = [each for each in cloud.requests[seen:] if each.action != LAUNCH[cloud.name]]
