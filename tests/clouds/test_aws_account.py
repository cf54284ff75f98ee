"""What gpupool asks of AWS outside Pulumi, and how it reads the answers."""

import hashlib
import json
import os
import time

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

import gpupool as gp
from gpupool.catalog.prices import current_price
from gpupool.clouds.aws.failures import classify
from gpupool.clouds.errors import CloudError, UnusableOffer
from gpupool.clouds.provider import account_for
from gpupool.clouds.scan import IncompleteScan
from gpupool.clouds.tags import ID_TAG, UNSAVED_TAG
from gpupool.placement import place
from tests.emulators.aws import ACCOUNT
from tests.support.clouds import policy_allows, stack_of

OURS = "0123456789ab"


def pool_of(**keys):
    keys = {"cloud": "aws", "gpu": "l4", "regions": "us-east-2", **keys}
    (pool,) = place(gp.ClusterSpec(pools={"train": keys})).pools
    return pool


def offer_of(pool):
    return pool.groups[0].offers[0]


def launch_error(code, status=400, message="No."):
    """As the provider words it."""
    return (
        f"creating EC2 Instance: operation error EC2: RunInstances, https response error StatusCode: {status}, "
        f"RequestID: 7c1f, api error {code}: {message}"
    )


def launch(aws, machine_type, stack_id=None, **more):
    tags = [{"Key": ID_TAG if stack_id else "team", "Value": stack_id or "vision"}]
    reply = aws.client("ec2", "us-east-2").run_instances(
        ImageId=aws.ec2.image("us-east-2", "any"),
        InstanceType=machine_type,
        MinCount=1,
        MaxCount=1,
        Placement={"AvailabilityZone": "us-east-2a"},
        BlockDeviceMappings=[{"DeviceName": "/dev/sda1", "Ebs": {"VolumeSize": 256, "VolumeType": "gp3"}}],
        TagSpecifications=[{"ResourceType": kind, "Tags": tags} for kind in ("instance", "volume")],
        **more,
    )
    return reply["Instances"][0]["InstanceId"]


def quotas_of(pool):
    found = account_for("aws").quotas(pool.spec, offer_of(pool), pool.spec.nodes, OURS)
    return {quota.name.split()[0]: quota for quota in found}


DIED = (
    "waiting for EC2 Instance (i-1) create: unexpected state 'shutting-down', wanted target 'running'. last error: {}"
)


@pytest.mark.parametrize(
    ("error", "kind", "words"),
    [
        (launch_error("InsufficientInstanceCapacity", 500), "stock", "out of stock"),
        (launch_error("InsufficientCapacity", 500), "stock", "out of stock"),
        (launch_error("InsufficientVolumeCapacity", 500), "stock", "out of stock"),
        (launch_error("InsufficientHostCapacity", 500), "stock", "out of stock"),
        (launch_error("SpotMaxPriceTooLow"), "stock", "out of stock"),
        (launch_error("Unsupported"), "stock", "out of stock"),
        (DIED.format("Server.SpotInstanceTermination: Spot instance termination"), "stock", "out of stock"),
        (launch_error("InsufficientFreeAddressesInSubnet"), "stock", "larger `subnet`"),
        (launch_error("MaxSpotInstanceCountExceeded"), "quota", "must allow 8"),
        (launch_error("PendingVerification"), "quota", "still verifying"),
        (launch_error("VpcLimitExceeded"), "quota", "Delete a VPC"),
        (launch_error("InternetGatewayLimitExceeded"), "quota", "Service Quotas"),
        (DIED.format("Client.VolumeLimitExceeded: Volume limit exceeded"), "quota", "Lower `disk`"),
        (launch_error("AuthFailure.ServiceLinkedRoleCreationNotPermitted"), "quota", "create-service-linked-role"),
        (launch_error("RequestLimitExceeded", 503), "transient", "throttling"),
        (launch_error("Throttling"), "transient", "throttling"),
        (launch_error("InternalError", 500), "transient", "fault"),
        (launch_error("UnknownError", 502), "transient", "fault"),
        (DIED.format("Server.InternalError: Internal error on launch"), "transient", "fault"),
        (launch_error("InvalidGroup.NotFound"), "transient", "caught up"),
        (launch_error("InvalidParameterValue", message="Invalid IAM Instance Profile name"), "transient", "caught up"),
        (launch_error("InvalidSubnet.Conflict"), "transient", "answer was lost"),
        (launch_error("EntityAlreadyExists", 409), "transient", "answer was lost"),
        (launch_error("BucketAlreadyOwnedByYou", 409), "transient", "answer was lost"),
        (launch_error("RouteAlreadyExists"), "transient", "answer was lost"),
        (launch_error("InvalidGroup.Duplicate"), "transient", "answer was lost"),
        (launch_error("Resource.AlreadyAssociated"), "transient", "answer was lost"),
        ("LimitExceeded: Cannot exceed quota for InstanceSessionsPerInstanceProfile: 1", "transient", "was lost"),
        ('request send failed, Post "https://ec2.us-east-2.amazonaws.com/": EOF', "transient", "connection"),
        ("read tcp 10.0.0.2:5000: use of closed network connection", "transient", "connection"),
        (launch_error("InvalidAMIID.NotFound"), "other", "InvalidAMIID"),
        (launch_error("UnauthorizedOperation", 403), "other", "Grant the permissions"),
        (DIED.format("Client.InternalError: Client error on launch"), "other", "key for encrypting"),
    ],
    ids=lambda value: value.rpartition("error")[2][:40],
)
def test_an_error_is_read_as_what_to_do_next(error, kind, words):
    refusal = classify(error, offer_of(pool_of()), 2)
    assert refusal.kind == kind and words in refusal.reason


def test_the_credentials_of_aws_login_reach_boto3_and_the_provider(aws, project, monkeypatch):
    session = f"arn:aws:iam::{ACCOUNT}:user/ada"
    (project / "config").write_text(f"[profile lab]\nlogin_session = {session}\nregion = us-east-2\n")
    key = ec.generate_private_key(ec.SECP256R1()).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
    )
    expires = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() + 3600))
    access = {"accessKeyId": "test", "secretAccessKey": "test", "sessionToken": "from-login", "accountId": ACCOUNT}
    token = {
        "accessToken": {**access, "expiresAt": expires},
        "tokenType": "aws_sigv4",
        "clientId": "arn:aws:signin:::devtools/same-device",
        "refreshToken": "refresh",
        "idToken": "id",
        "dpopKey": key.decode(),
    }
    (project / f"{hashlib.sha256(session.encode()).hexdigest()}.json").write_text(json.dumps(token))
    # Not through monkeypatch, which would put them back after the emulator has restored the environment.
    del os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"]
    monkeypatch.setenv("AWS_PROFILE", "lab")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(project / "config"))
    monkeypatch.setenv("AWS_LOGIN_CACHE_DIRECTORY", str(project))
    assert account_for("aws").bucket_credentials()["Token"] == "from-login"
    assert stack_of(aws).plan().nodes_to("create") == ["train-0"]


def test_quotas_count_what_others_use_and_not_the_stacks_own(aws):
    ec2 = aws.client("ec2", "us-east-2")
    launch(aws, "g6.xlarge", OURS)
    launch(aws, "g5.2xlarge", "another-stack")
    launch(aws, "g4dn.xlarge", InstanceMarketOptions={"MarketType": "spot"})
    launch(aws, "t3.micro")
    aws.stop(launch(aws, "g5.4xlarge"))
    aws.ec2.reserve("us-east-2b", "g5.8xlarge", 1)
    ours = [{"Key": ID_TAG, "Value": OURS}]
    ec2.create_vpc(CidrBlock="10.77.0.0/16", TagSpecifications=[{"ResourceType": "vpc", "Tags": ours}])
    ec2.create_vpc(CidrBlock="10.9.0.0/16")
    found = quotas_of(pool_of(nodes=2, disk=512))
    assert {code: (quota.needed, quota.used) for code, quota in found.items()} == {
        "L-DB2E81BA": (8, 8 + 32),
        "L-F678F1CE": (1, 2),  # with the default VPC
        "L-7A658B76": (1, 1),
    }
    assert quotas_of(pool_of(capacity="spot"))["L-3819A6DF"].used == 4


def test_nodes_with_several_efa_cards_need_elastic_ips(aws):
    aws.client("ec2", "us-east-2").allocate_address(Domain="vpc")
    aws.default_quotas["L-0263D0A3"] = 5
    quota = quotas_of(pool_of(gpu="h100:8", nodes=6))["L-0263D0A3"]
    assert (quota.needed, quota.used, quota.limit) == (6, 1, 5)


def test_a_named_reservation_and_subnet_need_no_vcpus_and_no_vpc(aws):
    assert list(quotas_of(pool_of(reservation="cr-1", subnet="subnet-1"))) == ["L-7A658B76"]


def test_a_place_that_an_ending_node_holds_in_a_reservation_counts_as_room(aws):
    held = aws.ec2.reserve("us-east-2a", "g6.xlarge", 1)
    target = {"CapacityReservationTarget": {"CapacityReservationId": held}}
    node = launch(aws, "g6.xlarge", CapacityReservationSpecification=target)
    pool, account = pool_of(reservation=held), account_for("aws")
    with pytest.raises(UnusableOffer, match="room for 0"):
        account.locate(pool.spec, offer_of(pool), 1)
    aws.ec2.ends_slowly = True
    aws.terminate(node)
    assert account.locate(pool.spec, offer_of(pool), 1)[0].zone == "us-east-2a"


def test_a_reservation_for_another_platform_is_refused(aws):
    pool = pool_of(reservation=aws.ec2.reserve("us-east-2a", "g6.xlarge", 1, instancePlatform="Windows"))
    with pytest.raises(UnusableOffer, match="is for Windows"):
        account_for("aws").locate(pool.spec, offer_of(pool), 1)


def test_an_ending_nodes_address_is_released_without_waiting_for_it(aws):
    ec2, account = aws.client("ec2", "us-east-2"), account_for("aws")
    (card,) = ec2.describe_instances(InstanceIds=[launch(aws, "p5.48xlarge", OURS)])["Reservations"][0]["Instances"][0][
        "NetworkInterfaces"
    ]
    tags = [{"ResourceType": "elastic-ip", "Tags": [{"Key": ID_TAG, "Value": OURS}]}]
    address = ec2.allocate_address(Domain="vpc", TagSpecifications=tags)["AllocationId"]
    ec2.associate_address(AllocationId=address, NetworkInterfaceId=card["NetworkInterfaceId"])
    aws.ec2.ends_slowly = True
    account.remove(account.find(OURS, ["us-east-2"]))
    assert ec2.describe_addresses()["Addresses"] == [] and len(aws.ec2.ending()) == 1


def test_a_search_goes_on_past_a_denied_region_and_says_so(aws):
    node, bucket = launch(aws, "g6.xlarge", OURS), f"gpupool-{OURS}"
    aws.client("s3").create_bucket(Bucket=bucket, CreateBucketConfiguration={"LocationConstraint": "eu-west-2"})
    aws.fail("denied", region="us-west-2")
    with pytest.raises(IncompleteScan, match="instances in us-west-2.*UnauthorizedOperation") as raised:
        account_for("aws").find(OURS, ["us-west-2", "us-east-2"])
    assert {each.id: each.region for each in raised.value.found} == {node: "us-east-2", bucket: "eu-west-2"}
    assert all(cause.denied for cause in raised.value.causes.values())


def test_a_search_with_no_credentials_says_that_and_nothing_else(aws, monkeypatch):
    del os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"]
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    with pytest.raises(CloudError, match="No AWS credentials") as raised:
        account_for("aws").find(OURS, ["us-east-2"])
    assert raised.value.no_credentials


def test_stopping_goes_on_past_a_spot_node_which_cannot_stop(aws):
    spot = launch(aws, "g6.xlarge", OURS, InstanceMarketOptions={"MarketType": "spot"})
    node, account = launch(aws, "g6.xlarge", OURS), account_for("aws")
    with pytest.raises(gp.ProvisionError, match=f"Could not stop aws instance {spot}"):
        account.stop(account.find(OURS, ["us-east-2"]))
    (stopped,) = [each for each in account.find(OURS, ["us-east-2"]) if not each.started]
    assert stopped.id == node and stopped.tags[UNSAVED_TAG] == "true"


def test_a_wrong_instance_profile_is_named(aws):
    with pytest.raises(gp.ProvisionError, match="There is no instance profile trainer"):
        account_for("aws").check_instance_profile("trainer")


@pytest.mark.parametrize(("location", "region"), [("EU", "eu-west-1"), (None, "us-east-1"), ("eu-west-2", "eu-west-2")])
def test_a_buckets_location_is_read_as_a_region(aws, location, region):
    placed = {"CreateBucketConfiguration": {"LocationConstraint": location}} if location else {}
    aws.client("s3").create_bucket(Bucket="datasets", **placed)
    assert account_for("aws").bucket_region("datasets") == region


@pytest.mark.parametrize(("name", "allowed"), [("gpupool-0123456789ab-train", True), ("admin", False)])
def test_the_manuals_policy_covers_a_missing_role_of_ours_and_no_other(name, allowed):
    assert policy_allows("iam:GetRole", f"arn:aws:iam::{ACCOUNT}:role/{name}") == allowed
    assert policy_allows("iam:DeleteInstanceProfile", f"arn:aws:iam::{ACCOUNT}:instance-profile/{name}") == allowed


def test_p5e_has_an_estimated_price():
    (machine,) = pool_of(gpu="h200:8", machine_type="p5e.48xlarge").machines
    price = current_price(machine, "us-east-2")
    assert (price.usd, price.estimate) == (39.80, True)


def test_p5e_is_chosen_only_where_p5en_is_not_sold():
    chosen = [pool_of(gpu="h200:8", regions=region).machines[0].name for region in ("us-east-2", "eu-west-2")]
    assert chosen == ["p5en.48xlarge", "p5e.48xlarge"]


def test_a_role_is_removed_though_the_answer_to_removing_its_policy_is_lost(aws):
    iam, name = aws.client("iam"), f"gpupool-{OURS}-train"
    tags = [{"Key": ID_TAG, "Value": OURS}]
    iam.create_role(RoleName=name, Path="/gpupool/", AssumeRolePolicyDocument="{}", Tags=tags)
    policy = {"Version": "2012-10-17", "Statement": [{"Effect": "Allow", "Action": "s3:GetObject", "Resource": "*"}]}
    iam.put_role_policy(RoleName=name, PolicyName="own", PolicyDocument=json.dumps(policy))
    aws.answers_to_lose.add("iam:DeleteRolePolicy")
    account = account_for("aws")
    account.remove(account.find(OURS, ["us-east-2"]))
    assert not aws.answers_to_lose and aws.leftovers() == []


def test_a_gateway_is_removed_though_the_answer_to_detaching_it_is_lost(aws):
    ec2 = aws.client("ec2", "us-east-2")
    network = ec2.create_vpc(CidrBlock="10.77.0.0/16")["Vpc"]["VpcId"]
    gateway = ec2.create_internet_gateway()["InternetGateway"]["InternetGatewayId"]
    ec2.attach_internet_gateway(InternetGatewayId=gateway, VpcId=network)
    ec2.create_tags(Resources=[network, gateway], Tags=[{"Key": ID_TAG, "Value": OURS}])
    aws.answers_to_lose.add("ec2:DetachInternetGateway")
    account = account_for("aws")
    account.remove(account.find(OURS, ["us-east-2"]))
    assert not aws.answers_to_lose and aws.leftovers() == []
