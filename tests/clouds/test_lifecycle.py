"""What the clouds receive, through the real engine and the real providers."""

import datetime
import json
import shutil
import time

import pytest

import gpupool as gp
from gpupool.clouds.errors import UnusableOffer
from gpupool.clouds.provider import account_for
from gpupool.placement import place
from gpupool.stack.volumes import ensure_bucket, remove_bucket_if_empty, volumes_of
from tests.provision import REPOSITORY
from tests.support.buckets import SCHEMES, create_bucket, object_store
from tests.support.clouds import REGIONS, check_expiry, definition, sent, stack_of
from tests.support.commands import gpupool
from tests.support.user_data import files_in
from tests.support.volumes import bucket_of, check_denied, check_pyarrow, check_reach


def ids(cloud):
    return {(each.id, each.private_ip) for each in cloud.instances()}


def check_aws(aws):
    raw = aws.instances()[0].raw
    assert raw["MetadataOptions.HttpTokens"] == "required" and raw["BlockDeviceMapping.1.Ebs.Encrypted"] == "true"
    assert raw["InstanceInitiatedShutdownBehavior"] == "terminate" and "KeyName" not in raw
    assert "deeplearning" in aws.ec2.image_name(raw["ImageId"])
    assert raw["BlockDeviceMapping.1.Ebs.Throughput"] == "500"
    assert "Placement.GroupName" not in raw and not aws.ec2.groups
    named = [{"Name": "group-id", "Values": [raw["NetworkInterface.1.SecurityGroupId.1"]]}]
    (group,) = aws.client("ec2", "us-east-2").describe_security_groups(Filters=named)["SecurityGroups"]
    rules = {rule.get("ToPort"): [each["CidrIp"] for each in rule["IpRanges"]] for rule in group["IpPermissions"]}
    assert rules.pop(22) == ["203.0.113.0/24"] and list(rules.values()) == [[]]
    assert group["IpPermissionsEgress"][0]["UserIdGroupPairs"][0]["GroupId"] == group["GroupId"]
    (policy,) = [each for each in sent(aws, "iam:PutRolePolicy") if each["PolicyName"] == "buckets"]
    reach = {rule["Resource"].split(":::")[1] for rule in json.loads(policy["PolicyDocument"])["Statement"]}
    own = f"gpupool-{aws.instances()[0].tags['gpupool-id']}"
    assert reach == {own, f"{own}/*"}
    check_expiry(aws)


def check_gcp(gcp):
    raw = gcp.instances()[0].raw
    assert raw["scheduling"]["instanceTerminationAction"] == "DELETE"
    assert int(raw["scheduling"]["maxRunDuration"]["seconds"]) == 26 * 3600
    assert raw["networkInterfaces"][0]["nicType"] == "GVNIC" and raw["disks"][0]["autoDelete"]
    assert "with-nvidia" in raw["disks"][0]["initializeParams"]["sourceImage"]
    assert gcp.compute.get(raw["resourcePolicies"][0])["groupPlacementPolicy"]["collocation"] == "COLLOCATED"
    ssh, inside = sorted(sent(gcp, "compute.firewalls.insert"), key=lambda rule: rule["name"], reverse=True)
    assert (ssh["sourceRanges"], ssh["allowed"][0]["ports"]) == (["203.0.113.0/24"], ["22"])
    assert inside["sourceTags"] == inside["targetTags"] == raw["tags"]["items"] and not inside.get("sourceRanges")
    (bucket,) = gcp.storage.buckets.values()
    assert bucket["iamConfiguration"]["publicAccessPrevention"] == "enforced"
    check_expiry(gcp)
    assert not gcp.iam.policies.get("projects/my-project")


def make_volumes(cloud):
    """A definition's volumes. The bucket of `models` is there already, in another region, as after an earlier `up`."""
    create_bucket(cloud, "lab-data")
    create_bucket(cloud, "unnamed")
    earlier = stack_of(cloud, limits={"volumes": {"models": "auto"}}, regions=REGIONS[cloud.name][1])
    ensure_bucket(earlier, volumes_of(earlier)["models"])
    return {"models": "auto", "corpus": f"{SCHEMES[cloud.name]}://lab-data/corpus"}


def check_volumes(cloud, stack, tmp_path):
    inventory = gp.attach("lab").inventory
    assert inventory.volumes == volumes_of(stack) == volumes_of(gp.Stack("lab"))
    regions = {name: volume.region for name, volume in inventory.volumes.items()}
    assert regions == {"models": REGIONS[cloud.name][1], "corpus": {"aws": "us-east-1", "gcp": None}[cloud.name]}
    assert (inventory.pools[0].cache, inventory.pools[0].cache_gib) == ("/nvme", 100)
    instance = cloud.instances()[0]
    for volume in inventory.volumes.values():
        check_reach(cloud, instance, volume)
    check_denied(cloud, instance, "unnamed")
    check_pyarrow(cloud, instance, inventory.storage[cloud.name].url)
    with pytest.MonkeyPatch.context() as colleague:
        colleague.setenv("GPUPOOL_HOME", str(tmp_path / "colleague"))
        assert not remove_bucket_if_empty(gp.Stack("lab", stack.spec), inventory.volumes["models"])


@pytest.mark.long
def test_a_pool_from_up_to_destroy(cloud, project, tmp_path, capfd):
    def stack(ttl="2h", volumes=None, **changes):
        pool = {"nodes": 2, "ssh_from": "203.0.113.0/24", "tags": {"team": "vision"}, **changes}
        return stack_of(cloud, limits={"ttl": ttl, "volumes": volumes}, **pool)

    stack().apply()
    first = ids(cloud)
    assert len(first) == 2 and all(each.tags["team"] == "vision" for each in cloud.instances())
    {"aws": check_aws, "gcp": check_gcp}[cloud.name](cloud)
    runner = gp.attach("lab")
    assert {(node.instance_id, node.private_host) for node in runner.nodes} == first
    assert len({node.host_key for node in runner.nodes}) == 2
    (state,) = (path.read_text() for path in project.parent.glob("home/state/.pulumi/stacks/*/lab.json"))
    assert "PRIVATE KEY" not in state and "#cloud-config" not in state
    assert cloud.name == "gcp" or cloud.instances()[0].raw["UserData"][:200] not in state

    cloud.new_image()
    assert stack().plan().changes == []
    volumes = make_volumes(cloud)
    regions = [*stack().spec.pools["train"].regions, "fra"]
    grown = stack("3h", volumes, nodes=3, regions=regions, cache="/nvme", cache_size="100GB")
    models = volumes_of(grown)["models"]
    plan = grown.plan()
    assert f"models: {models.url} in {models.region}, $0.02" in str(plan)
    assert {step.op for step in plan.changes if "gpupool:" not in step.type} == {"create"}
    grown.apply(plan=plan)
    assert "These nodes keep their old limits until the next `up`. train-0: " in capfd.readouterr().err
    assert ids(cloud) > first and len(ids(cloud)) == 3
    images = {json.dumps(each.raw.get("ImageId") or each.raw["disks"]) for each in cloud.instances()}
    assert len(images) == 1
    check_volumes(cloud, grown, tmp_path)
    files = object_store(cloud, bucket_of(models))
    files.put("models/weights", b"1")

    changed = stack(volumes={"models": "auto"}, nodes=1, image={"apt": ["ffmpeg"]})
    plan = changed.plan()
    assert "will be REPLACED, and lose their disks: train-0" in str(plan) and len(plan.doomed_nodes) == 3
    changed.apply(force=True, plan=plan)
    assert ["ffmpeg" in each.user_data for each in cloud.instances()] == [True]
    check_denied(cloud, cloud.instances()[0], "lab-data")
    changed.destroy(force=True)
    said = capfd.readouterr().err
    assert f"`gpupool volume rm lab NAME` deletes one.\n  models: {models.url}" in said
    assert cloud.leftovers() == [f"buckets/{name}" for name in (bucket_of(models), "lab-data", "unnamed")]
    assert bytes(files.get("models/weights").bytes()) == b"1" and "The engine did not finish" not in said


@pytest.mark.long
def test_every_kind_of_capacity_and_network_in_one_stack_on_both_clouds(aws, gcp, capfd):
    ec2, iam = aws.client("ec2", "us-east-2"), aws.client("iam")
    vpc = ec2.create_vpc(CidrBlock="10.9.0.0/16")["Vpc"]["VpcId"]
    subnet = ec2.create_subnet(VpcId=vpc, CidrBlock="10.9.1.0/24", AvailabilityZone="us-east-2c")["Subnet"]["SubnetId"]
    iam.create_instance_profile(InstanceProfileName="mine")
    held = aws.ec2.reserve("us-east-2b", "g5.xlarge", 1)
    block = aws.ec2.reserve(
        "us-east-2a", "p5.48xlarge", 2, reservationType="capacity-block", endDate="2100-01-01T11:30:00Z"
    )
    network = gcp.compute.insert("projects/my-project/global/networks", {"name": "mine"})["selfLink"]
    own_subnet = {"name": "mine", "network": network, "ipCidrRange": "10.9.0.0/24"}
    gcp.compute.insert("projects/my-project/regions/us-central1/subnetworks", own_subnet)
    account = gcp.iam.create_account("my-project", {"accountId": "trainer"})["email"]
    gcp.storage.create_bucket({"name": "datasets"})
    create_bucket(gcp, "uniform")
    named = gcp.compute.reserve("us-central1-b", "a3-ultragpu-8g", 1)
    aws.keep(), gcp.keep()

    on_aws, on_gcp = {"cloud": "aws", "regions": "us-east-2"}, {"cloud": "gcp", "regions": "us-central1"}
    closed = {"private": True, "jump": "me@bastion"}
    pools = {
        "spot": {"cloud": "aws", "gpu": "v100", "capacity": "spot", "regions": "us-west-2"},
        "held": {**on_aws, "gpu": "a10", "reservation": held},
        "block": {**on_aws, "gpu": "h100:8", "nodes": 2, "reservation": block},
        "made": {**on_aws, "gpu": "t4", "nodes": 2, "reservation": "create"},
        "closed": {**on_aws, "subnet": subnet, "instance_profile": "mine", **closed},
        "N1 Spread": {**on_gcp, "gpu": "t4:2", "nodes": 2, "regions": ["ams", "iad"], "placement": "spread"},
        "g-spot": {**on_gcp, "gpu": "l4", "capacity": "spot", "buckets": ["gs://datasets"]},
        "g-flex": {**on_gcp, "gpu": "l4", "capacity": "flex-start"},
        "g-held": {**on_gcp, "gpu": "h200:8", "reservation": named},
        "g-closed": {**on_gcp, "subnet": "mine", "service_account": account, **closed},
    }
    volumes = {"models": "auto", "wide": "gs://datasets/a", "narrow": "gs://uniform/a"}
    stack = gp.Stack("mixed", gp.ClusterSpec(pools=pools, ttl="6h", volumes=volumes))
    stack.apply()
    assert "is granted all of gs://datasets. To narrow that" in capfd.readouterr().err
    made = {each.tags["gpupool-pool"]: each for each in aws.instances() + gcp.instances()}
    target = "CapacityReservationSpecification.CapacityReservationTarget.CapacityReservationId"

    assert made["spot"].raw["InstanceMarketOptions.SpotOptions.SpotInstanceType"] == "one-time"
    assert "canonical" in aws.ec2.image_name(made["spot"].raw["ImageId"]) and "cuda-drivers" in made["spot"].user_data
    assert (made["held"].raw[target], made["held"].zone) == (held, "us-east-2b")
    assert (made["block"].raw["InstanceMarketOptions.MarketType"], made["block"].raw["cards"]) == ("capacity-block", 32)
    assert len(sent(aws, "ec2:AllocateAddress")) == 2 and "Placement.GroupName" not in made["block"].raw
    created = aws.ec2.reservations[made["made"].raw[target]]
    left = datetime.datetime.fromisoformat(created["endDate"][:19] + "+00:00") - datetime.datetime.now(
        datetime.timezone.utc
    )
    assert (created["instanceMatchCriteria"], round(left.total_seconds() / 3600)) == ("targeted", 6)
    assert subnet in made["closed"].raw.values() and made["closed"].raw["IamInstanceProfile.Name"] == "mine"
    assert made["closed"].raw["NetworkInterface.1.AssociatePublicIpAddress"] == "false"

    spread = [each for each in gcp.instances() if each.machine_type == "n1-standard-4"]
    assert sorted(each.zone for each in spread) == ["europe-west4-a", "us-east4-a"]
    assert spread[0].raw["guestAccelerators"][0]["acceleratorCount"] == 2
    assert made["g-spot"].raw["scheduling"]["provisioningModel"] == "SPOT"
    assert made["g-flex"].raw["scheduling"]["provisioningModel"] == "FLEX_START"
    assert gcp.iam.allows(made["g-spot"].raw["serviceAccounts"][0]["email"], "storage.objects.get", "buckets/datasets")
    assert not gcp.iam.allows(account, "storage.objects.get", "buckets/datasets")
    assert not gcp.iam.allows(account, "compute.instances.delete", made["g-spot"].id)
    assert (made["g-held"].raw["reservationAffinity"]["values"], made["g-held"].zone) == ([named], "us-central1-b")
    assert made["g-closed"].public_ip is None

    inventory = {pool.name: pool for pool in gp.attach("mixed").inventory.pools}
    wind_down = datetime.datetime.fromisoformat("2100-01-01T11:00:00+00:00").timestamp()
    assert [node.capacity_ends for node in inventory["block"].nodes] == [wind_down] * 2
    assert json.loads(files_in(made["block"].user_data)["/opt/gpupool/watchdog.json"])["capacity_ends"] == wind_down
    # A profile of the user's own may not be able to renew a lease.
    hours = {name: round((aws.backstop(made[name]) - time.time()) / 3600) for name in ("closed", "spot")}
    assert hours == {"closed": 30, "spot": 1}
    assert inventory["made"].reservation == created["capacityReservationId"]
    assert (inventory["closed"].nodes[0].host, inventory["closed"].jump) == (made["closed"].private_ip, "me@bastion")
    assert stack.plan().changes == []
    for instance in aws.instances():
        aws.terminate(instance.id)
    for instance in gcp.instances():
        gcp.terminate(instance.id)
    billing = json.loads(gpupool("status", "mixed", "--json").stdout)["billing_without_a_node"]
    assert {each["what"].split()[1] for each in billing} >= {"reservation"}
    stack.destroy(discard=True)
    assert remove_bucket_if_empty(stack, volumes_of(stack)["models"])
    assert aws.leftovers() + gcp.leftovers() == [] and "The engine did not finish" not in capfd.readouterr().err
    assert aws.ec2.reservations[held]["state"] == aws.ec2.reservations[block]["state"] == "active"


def test_a_reservation_is_checked_before_any_node_is_made(cloud):
    on_aws = cloud.name == "aws"
    reserve = cloud.ec2.reserve if on_aws else cloud.compute.reserve
    zone, other, machine = (
        ("us-east-2a", "us-east-2b", "g6.xlarge") if on_aws else ("us-central1-a", "us-central1-b", "g2-standard-4")
    )
    past, future = "2020-01-01T00:00:00Z", "2999-01-01T00:00:00Z"
    cases = {
        "is for other.type": reserve(zone, "other.type", 2),
        "has room for 1 more nodes, not 2": reserve(zone, machine, 1),
        f"is in {other}": reserve(other, machine, 2),
        "end(s|ed) at 2020": reserve(zone, machine, 2, **{"endDate" if on_aws else "deleteAtTime": past}),
        "starts at 2999|is creating": reserve(
            zone, machine, 2, **({"startDate": future} if on_aws else {"status": "CREATING"})
        ),
        "There is no reservation": "cr-0123456789abcdef0",
    }
    for problem, reservation in cases.items():
        (pool,) = place(definition(cloud, nodes=2, regions=[], zones=[zone], reservation=reservation)).pools
        with pytest.raises(UnusableOffer, match=problem):
            account_for(cloud.name).locate(pool.spec, pool.groups[0].offers[0], 2)

    small = cases["has room for 1 more nodes, not 2"]
    with pytest.raises(gp.ProvisionError, match="has room for 1 more"):
        stack_of(cloud, nodes=2, reservation=small).apply()
    assert not [
        request for request in cloud.requests if request.action in ("ec2:RunInstances", "compute.instances.insert")
    ]
    if not on_aws:
        fallback = stack_of(cloud, nodes=2, reservation=small, capacity=["reserved", "on-demand"])
        assert "on-demand in us-central1 (us-central1-a)" in str(fallback.plan())


# A Slurm pool's plan asks its cluster, so tests/slurm/ has that one.
@pytest.mark.parametrize("name", sorted({path.stem for path in (REPOSITORY / "stacks").glob("*.yaml")} - {"slurm"}))
def test_every_ready_definition_previews(name, aws, gcp, project):
    for folder in ("stacks", "images"):
        shutil.copytree(REPOSITORY / folder, project / folder)
    if name in ("aws-reserved", "gcp-a100"):
        # As the release had them, so that a created reservation's names are held too.
        with open(project / "stacks" / f"{name}.yaml", "a") as file:
            file.write("    reservation: create\n")
    plan = gp.Stack(name).plan()
    # Of a range, Pulumi makes only the head.
    made = [1 if pool.max_nodes else pool.nodes for pool in plan.placement.spec.pools.values()]
    assert sum(step.is_node for step in plan.changes) == sum(made)
    assert aws.leftovers() == gcp.leftovers() == []
    # A resource under another name would be replaced by an upgrade.
    released = json.loads((REPOSITORY / "tests/stacks/stored/resource-names.json").read_text())
    missing = set(released.get(name, [])) - {f"{step.type} {step.name}" for step in plan.changes}
    # This one has no EFA, so it has a placement group only if the release made it.
    assert [each.rpartition(".")[2] for each in missing] == (["placement-group"] if name == "aws-reserved" else [])


def test_doctor_names_the_quota_that_is_short(cloud, project):
    (project / "big.yaml").write_text(json.dumps(definition(cloud, nodes=3).to_data()))
    assert "FAILED" not in gpupool("doctor", "big.yaml").stdout
    cloud.quotas.update({"L-DB2E81BA": 8}) if cloud.name == "aws" else cloud.compute.quotas.update(NVIDIA_L4_GPUS=2)
    expected = {"aws": "must allow 12, and allows 8", "gcp": "(NVIDIA_L4) in us-central1 must allow 3"}[cloud.name]
    assert expected in gpupool("doctor", "big.yaml", code=1).stdout


@pytest.mark.parametrize(("name", "remedy"), [("aws", "aws configure"), ("gcp", "gcloud auth application-default")])
def test_missing_credentials_and_a_missing_extra_are_one_line_each(project, monkeypatch, name, remedy):
    monkeypatch.setenv("HOME", str(project))
    definition_file = REPOSITORY / "stacks" / f"{name}-t4.yaml"
    (line,) = gpupool("plan", definition_file, code=1).stderr.splitlines()
    assert remedy in line
    (project / "sitecustomize.py").write_text(f"import sys; sys.modules['pulumi_{name}'] = None")
    monkeypatch.setenv("PYTHONPATH", str(project))
    (line,) = gpupool("plan", definition_file, code=2).stderr.splitlines()
    assert f"pip install 'gpupool[{name}]'" in line
