"""What moto's EC2 lacks: reservations, placement groups, stock, quota, and refusing to delete what is in use."""

import datetime
import itertools
import re
import time
from dataclasses import dataclass
from urllib.parse import urlencode
from xml.etree import ElementTree
from xml.sax.saxutils import escape

from werkzeug.wrappers import Response

NAMESPACE = "http://ec2.amazonaws.com/doc/2016-11-15/"
ENABLED_REGIONS = ("us-east-1", "us-east-2", "us-west-2", "eu-west-1")
TARGET = "CapacityReservationSpecification.CapacityReservationTarget.CapacityReservationId"
# A region's token buckets, as size and refill a second. Each action has its own.
LAUNCH_BUCKET, READING_BUCKET, CHANGING_BUCKET = (5, 2), (100, 20), (50, 5)


def xml(value):
    if isinstance(value, dict):
        return "".join(f"<{key}>{xml(item)}</{key}>" for key, item in value.items() if item is not None)
    return "".join(f"<item>{xml(item)}</item>" for item in value) if isinstance(value, list) else escape(str(value))


def reply(action, **fields):
    return Response(f'<{action}Response xmlns="{NAMESPACE}">{xml(fields)}</{action}Response>', content_type="text/xml")


class Refusal(Exception):
    def __init__(self, code, message, status=400):
        super().__init__(message)
        self.code, self.status = code, status

    def response(self):
        error = {"Errors": {"Error": {"Code": self.code, "Message": str(self)}}, "RequestID": "0"}
        return Response(f"<Response>{xml(error)}</Response>", self.status, content_type="text/xml")


@dataclass
class Script:
    """A refusal that a test has asked for."""

    action: str
    refusal: Refusal
    region: str | None = None
    times: float = float("inf")


def listed(fields, prefix):
    return [value for key, value in fields.items() if re.fullmatch(rf"{prefix}\.\d+", key)]


def tag_set(fields, kind=None):
    """The tags that a request gives to what it makes, or to one kind of that."""
    keys = [key for key in fields if re.fullmatch(r"TagSpecifications?\.\d+\.Tag\.\d+\.Key", key)]
    keys = [key for key in keys if kind in (None, fields.get(f"{key.partition('.Tag.')[0]}.ResourceType"))]
    return [{"key": fields[key], "value": fields[f"{key[:-3]}Value"]} for key in keys]


class Ec2:
    def __init__(self, strikes, backend, images):
        self.strikes, self.backend, self.images = strikes, backend, images
        self.stock = {}
        """A zone, or a kind of capacity, to the most instances that it holds at once."""
        self.scripts = []
        self.limits_rates = False
        """Whether requests are throttled at EC2's rates."""
        self.throttled = []
        """The actions that were."""
        self.ends_slowly = False
        """Whether an instance stays `shutting-down` until `finish_ending`, as one with GPUs does for minutes."""
        self.cancelled_spot_requests = set()
        self._buckets, self._answered = {}, {}
        self.image_version = 1
        self.reservations, self.groups = {}, {}
        self._images, self._launched, self._regions = {}, [], set()
        self._serial = itertools.count(1)

    def live(self):
        return [(each, raw) for each, raw in self._launched if each.state != "terminated"]

    def end(self, instance):
        if not self.ends_slowly:
            instance.ec2_backend.terminate_instances([instance.id])
        elif instance.state != "terminated":
            instance._state.name, instance._state.code = "shutting-down", 32

    def ending(self):
        return [each for each, _ in self.live() if each.state == "shutting-down"]

    def finish_ending(self):
        self.ends_slowly = False
        for each in self.ending():
            self.end(each)

    def refuse(self, action, code, message, status=400, **when):
        self.scripts.append(Script(action, Refusal(code, message, status), **when))

    def _over_rate(self, action, region):
        size, refill = READING_BUCKET if action.startswith("Describe") else CHANGING_BUCKET
        if action == "RunInstances":
            size, refill = LAUNCH_BUCKET
        now = time.monotonic()
        tokens, then = self._buckets.get((action, region), (size, now))
        tokens = min(size, tokens + (now - then) * refill)
        self._buckets[action, region] = (tokens - 1 if tokens >= 1 else tokens), now
        return tokens < 1

    def is_spot(self, raw):
        return raw.get("InstanceMarketOptions.MarketType") == "spot"

    def listing(self):
        yield from (each.id for each, _ in self.live())
        yield from (name for name, held in self.reservations.items() if held["state"] == "active")
        yield from self.groups
        yield from self.images.listing()
        for backend in map(self.backend, self._regions):
            yield from (vpc.id for vpc in backend.vpcs.values() if not vpc.is_default)
            yield from (
                each.id for zone in backend.subnets.values() for each in zone.values() if not each.default_for_az
            )
            yield from (each.id for vpc in backend.groups.values() for each in vpc.values() if each.name != "default")
            yield from (*backend.internet_gateways, *backend.launch_templates)
            yield from (address.allocation_id for address in backend.addresses)
            yield from (volume.id for volume in backend.volumes.values())

    def image(self, region, parameter):
        key = region, parameter, self.image_version
        if key not in self._images:
            self._images[key] = self.backend(region).register_image(name=f"{parameter}-{self.image_version}").id
        return self._images[key]

    def image_name(self, image_id):
        return next(parameter for (_, parameter, _), each in self._images.items() if each == image_id)

    def reserve(self, zone, machine_type, count, **more):
        name = f"cr-{next(self._serial):017x}"
        self.reservations[name] = {
            **{"capacityReservationId": name, "availabilityZone": zone, "instanceType": machine_type},
            **{"totalInstanceCount": count, "state": "active", "instancePlatform": "Linux/UNIX", "tenancy": "default"},
            **{"ebsOptimized": "false", "ephemeralStorage": "false", "ownerId": "123456789012", **more},
        }
        return name

    def handle(self, action, region, fields, forward):
        self._regions.add(region)
        if self.strikes("throttle", region) or (self.limits_rates and self._over_rate(action, region)):
            self.throttled.append(action)
            raise Refusal("RequestLimitExceeded", "Request limit exceeded.", 503)
        for script in self.scripts:
            if script.action == action and script.region in (None, region) and script.times > 0:
                script.times -= 1
                raise script.refusal
        # A request that is repeated with its token gets the first one's answer, and makes nothing.
        repeated = action, region, fields.get("ClientToken")
        if repeated in self._answered:
            return self._answered[repeated]
        response = self._carry_out(action, region, fields, forward)
        if "ClientToken" in fields and response.status_code == 200:
            self._answered[repeated] = response
        return response

    def _carry_out(self, action, region, fields, forward):
        if own := getattr(self, action, None):
            return own(region, fields, forward)
        if self.images.handles(action):
            return getattr(self.images, action)(region, fields, forward)
        used = {"DeleteSubnet": "SubnetId", "DeleteSecurityGroup": "GroupId"}.get(action)
        if used and any(fields[used] in raw.values() for _, raw in self.live()):
            raise Refusal("DependencyViolation", f"{fields[used]} has a dependent object")
        return forward()

    def _refuse_if_short(self, region, zone, capacity, count=1):
        names = [zone, self.backend(region).get_zone_by_name(zone).zone_id]
        if self.strikes("quota", region, names):
            raise Refusal("VcpuLimitExceeded", "You have requested more vCPU capacity than your limit of 0 allows.")
        taken = [key for _, raw in self.live() for key in (raw["Placement.AvailabilityZone"], self._capacity(raw))]
        sold_out = any(taken.count(key) + count > self.stock[key] for key in (zone, capacity) if key in self.stock)
        if sold_out or self.strikes("stock", region, names):
            raise Refusal("InsufficientInstanceCapacity", f"We do not have sufficient capacity in {zone}.", 500)

    def _capacity(self, raw):
        return "reserved" if TARGET in raw else "spot" if self.is_spot(raw) else "on-demand"

    def _room(self, name):
        return int(self.reservations[name]["totalInstanceCount"]) - sum(
            raw.get(TARGET) == name for _, raw in self.live()
        )

    def RunInstances(self, region, fields, forward):
        raw, zone, count = dict(fields), fields["Placement.AvailabilityZone"], int(fields["MinCount"])
        self.images.check_launch(region, fields)
        if fields["ImageId"] in self.images.made:
            raw["image"] = self.images.made[fields["ImageId"]][1].name
        if template := fields.get("LaunchTemplate.LaunchTemplateId"):
            cards = self.backend(region).launch_templates[template].latest_version().data["NetworkInterfaces"]
            raw |= {"subnet": cards[0]["SubnetId"], "group": cards[0]["Groups"][0], "cards": len(cards)}
            public = "true" if cards[0].get("AssociatePublicIpAddress") else "false"
            if len(cards) > 1 and public == "true":
                raise Refusal("InvalidParameterCombination", "A public address needs a single network interface.")
            card = {"SubnetId": raw["subnet"], "SecurityGroupId.1": raw["group"], "AssociatePublicIpAddress": public}
            fields = {key: value for key, value in fields.items() if not key.startswith("LaunchTemplate")}
            fields |= {f"NetworkInterface.1.{key}": value for key, value in {**card, "DeviceIndex": "0"}.items()}
        if (group := fields.get("Placement.GroupName")) and group not in self.groups:
            raise Refusal("InvalidPlacementGroup.Unknown", f"The placement group {group} is unknown.")
        if name := fields.get(TARGET):
            held = self.reservations[name]
            block = fields.get("InstanceMarketOptions.MarketType") == "capacity-block"
            wanted = zone, fields["InstanceType"], fields.get("Placement.Tenancy", "default"), block
            if wanted != (
                held["availabilityZone"],
                held["instanceType"],
                held["tenancy"],
                held.get("reservationType") == "capacity-block",
            ):
                raise Refusal("InvalidParameterCombination", "The reservation does not match the instance.")
            if self._room(name) < count:
                raise Refusal("ReservationCapacityExceeded", "The reservation does not have sufficient capacity.")
        else:
            self._refuse_if_short(region, zone, self._capacity(fields), count)
        # A host outlives its instance by a moment, and would answer for a new one that got its address.
        for subnet in self.backend(region).describe_subnets():
            subnet._unused_ips.clear()
        # moto would give them all the same network card.
        single = {key: value for key, value in fields.items() if not key.startswith("InstanceMarket")}
        single |= {"MinCount": 1, "MaxCount": 1}
        responses = [self._run_one(region, raw, forward(urlencode(single).encode())) for _ in range(count)]
        for other in responses[1:]:
            item = re.search(rb"<instancesSet>(.*)</instancesSet>", other.data, re.DOTALL)[1]
            responses[0].data = responses[0].data.replace(b"</instancesSet>", item + b"</instancesSet>")
        return responses[0]

    def _run_one(self, region, raw, response):
        """Add to an instance that moto has made what moto leaves out."""
        if made := re.search(rb"<instanceId>(.*?)<", response.data):
            backend = self.backend(region)
            instance = backend.get_instance(made[1].decode())
            self._launched.append((instance, raw))
            for device in instance.block_device_mapping.values():
                volume = backend.get_volume(device.volume_id)
                if volume.volume_type == "gp3":
                    volume.throughput = int(raw.get("BlockDeviceMapping.1.Ebs.Throughput", 125))
            card_tags = {each["key"]: each["value"] for each in tag_set(raw, "network-interface")}
            backend.create_tags([card.id for card in instance.nics.values()], card_tags)
            if template := raw.get("LaunchTemplate.LaunchTemplateId"):
                marks = {"aws:ec2launchtemplate:id": template, "aws:ec2launchtemplate:version": "1"}
                backend.create_tags([instance.id], marks)
        return response

    def DescribeInstances(self, region, fields, forward):
        """Adds what was asked for at the launch and moto forgot."""
        response = forward()
        text = re.sub(rb' xmlns="[^"]*"', b"", response.data)
        document, launched = ElementTree.fromstring(text), {each.id: raw for each, raw in self._launched}
        for item in document.findall(".//instancesSet/item"):
            raw = launched.get(item.findtext("instanceId"), {})
            groups = [{"groupId": value} for key, value in raw.items() if "SecurityGroupId" in key or key == "group"]
            market = raw.get("InstanceMarketOptions.MarketType")
            target = {"capacityReservationTarget": {"capacityReservationId": raw[TARGET]}} if TARGET in raw else None
            _put(item, groupSet=groups, instanceLifecycle=market, capacityReservationSpecification=target)
            _put(item, capacityReservationId=raw.get(TARGET))
            _put(item, spotInstanceRequestId=f"sir-{item.findtext('instanceId')[2:]}" if market == "spot" else None)
            _put(item.find("placement"), groupName=raw.get("Placement.GroupName"), tenancy=raw.get("Placement.Tenancy"))
            for card in item.findall("networkInterfaceSet/item")[:1]:
                _put(card, groupSet=groups)
                private = raw.get("NetworkInterface.1.AssociatePublicIpAddress") == "false"
                for association in card.findall("association") if private else []:
                    card.remove(association)
        response.data = ElementTree.tostring(document)
        return response

    def DescribeRegions(self, region, fields, forward):
        """Few, since moto takes long to set each one up."""
        enabled = sorted({*ENABLED_REGIONS, *self._regions})
        return reply("DescribeRegions", regionInfo=[{"regionName": name} for name in enabled])

    def DescribeLaunchTemplateVersions(self, region, fields, forward):
        """moto takes the template's own tags for those of its instances."""
        response = forward()
        response.data = re.sub(rb"<tagSpecificationSet>.*</tagSpecificationSet>", b"", response.data)
        return response

    def DescribeSpotInstanceRequests(self, region, fields, forward):
        (name,) = listed(fields, "SpotInstanceRequestId")
        request = {"spotInstanceRequestId": name, "type": "one-time", "instanceInterruptionBehavior": "terminate"}
        return reply(
            "DescribeSpotInstanceRequests",
            spotInstanceRequestSet=[{**request, "state": "active", "status": {"code": "fulfilled"}}],
        )

    def CancelSpotInstanceRequests(self, region, fields, forward):
        self.cancelled_spot_requests.update(listed(fields, "SpotInstanceRequestId"))
        return reply("CancelSpotInstanceRequests")

    def TerminateInstances(self, region, fields, forward):
        if self.strikes("delete", region):
            raise Refusal("OperationNotPermitted", "The instance may not be terminated.")
        if not self.ends_slowly:
            return forward()
        for name in listed(fields, "InstanceId"):
            self.end(self.backend(region).get_instance(name))
        return reply("TerminateInstances")

    def StopInstances(self, region, fields, forward):
        if any(each.id in listed(fields, "InstanceId") and self.is_spot(raw) for each, raw in self.live()):
            raise Refusal("UnsupportedOperation", "You can't stop a Spot Instance that has a one-time request.")
        return forward()

    def ReleaseAddress(self, region, fields, forward):
        for address in self.backend(region).addresses:
            in_use = any(address.eni in each.nics.values() for each, _ in self.live())
            if address.allocation_id == fields.get("AllocationId") and in_use:
                raise Refusal("InvalidIPAddress.InUse", f"Address {address.public_ip} is in use.")
        return forward()

    def CreatePlacementGroup(self, region, fields, forward):
        name = fields["GroupName"]
        if name in self.groups:
            raise Refusal("InvalidPlacementGroup.Duplicate", f"The placement group {name} already exists.")
        self.groups[name] = {
            **{"groupName": name, "state": "available", "strategy": fields["Strategy"], "tagSet": tag_set(fields)},
            "groupId": f"pg-{next(self._serial):017x}",
            "groupArn": f"arn:aws:ec2:{region}:123456789012:placement-group/{name}",
        }
        return reply("CreatePlacementGroup", placementGroup=self.groups[name])

    def DescribePlacementGroups(self, region, fields, forward):
        names = listed(fields, "GroupName")
        if set(names) - set(self.groups):
            raise Refusal("InvalidPlacementGroup.Unknown", "The placement group is unknown.")
        here = [
            each
            for name, each in self.groups.items()
            if f":{region}:" in each["groupArn"] and name in (names or [name])
        ]
        return reply("DescribePlacementGroups", placementGroupSet=here)

    def DeletePlacementGroup(self, region, fields, forward):
        if any(raw.get("Placement.GroupName") == fields["GroupName"] for _, raw in self.live()):
            raise Refusal("InvalidPlacementGroup.InUse", "The placement group is in use.")
        if not self.groups.pop(fields["GroupName"], None):
            raise Refusal("InvalidPlacementGroup.Unknown", "The placement group is unknown.")
        return reply("DeletePlacementGroup", **{"return": "true"})

    def CreateCapacityReservation(self, region, fields, forward):
        self._refuse_if_short(region, fields["AvailabilityZone"], "reserved")
        kept = {
            key[0].lower() + key[1:]: fields.get(key)
            for key in ("EndDate", "EndDateType", "InstanceMatchCriteria", "PlacementGroupArn")
        }
        now = datetime.datetime.now(datetime.timezone.utc).isoformat()
        name = self.reserve(
            fields["AvailabilityZone"],
            fields["InstanceType"],
            fields["InstanceCount"],
            tagSet=tag_set(fields),
            startDate=now,
            **kept,
        )
        return reply("CreateCapacityReservation", capacityReservation=self.reservations[name])

    def DescribeCapacityReservations(self, region, fields, forward):
        here = {name: held for name, held in self.reservations.items() if held["availabilityZone"][:-1] == region}
        names = listed(fields, "CapacityReservationId") or here
        if set(names) - set(here):
            raise Refusal("InvalidCapacityReservationId.NotFound", "The reservation does not exist.")
        described = [{**here[name], "availableInstanceCount": self._room(name)} for name in names]
        return reply("DescribeCapacityReservations", capacityReservationSet=described)

    def ModifyCapacityReservation(self, region, fields, forward):
        held = self.reservations[fields["CapacityReservationId"]]
        held["totalInstanceCount"] = fields["InstanceCount"]
        held["endDate"] = fields.get("EndDate", held.get("endDate"))
        return reply("ModifyCapacityReservation", **{"return": "true"})

    def CancelCapacityReservation(self, region, fields, forward):
        self.reservations[fields["CapacityReservationId"]]["state"] = "cancelled"
        return reply("CancelCapacityReservation", **{"return": "true"})


def _put(element, **children):
    for name, value in children.items():
        if value:
            for old in element.findall(name):
                element.remove(old)
            element.append(ElementTree.fromstring(xml({name: value})))
