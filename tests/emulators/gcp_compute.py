"""The part of Compute Engine that gpupool uses, with the refusals that the real one is known for."""

import copy
import datetime
import itertools

from gpupool.catalog.regions import known_regions
from tests.emulators.gcp_discovery import Refusal, Violation, exists, not_found
from tests.emulators.gcp_quotas import Quotas
from tests.emulators.gcp_rules import capacity_of, check_instance, check_labels, check_match, last, path_of

LINK = "https://www.googleapis.com/compute/v1/"
FAMILIES = {
    "ubuntu-os-cloud": ["ubuntu-2204-lts", "ubuntu-2404-lts-amd64"],
    "ubuntu-os-accelerator-images": [
        f"ubuntu-accelerator-{release}-amd64-with-nvidia-580" for release in ("2204", "2404")
    ],
}
IMAGE_BYTES = 12 << 30
RESERVED_ONLY_AHEAD = ("a3-ultra", "a4-")
# What can become of a sound request for an instance: the operation's error code, and its text.
MISHAPS = {
    "internal": ("INTERNAL_ERROR", "Internal error. Please try again or contact Google Support. (Code: '123')"),
    "account not visible": (
        "EXTERNAL_RESOURCE_NOT_FOUND",
        "The resource '{account}' of type 'serviceAccount' was not found.",
    ),
}


class Failure(Exception):
    """An error that arrives in the operation, after the request was accepted."""

    def __init__(self, code, message):
        super().__init__(message)
        self.code = code


def _without_nulls(value):
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_without_nulls(item) for item in value if item is not None]
    return value


class Compute:
    def __init__(self, strikes, iam, on_capture):
        self.strikes, self.iam, self.on_capture = strikes, iam, on_capture
        self.stock = {}
        """A zone, or a kind of capacity, to the most instances that it holds at once."""
        self.resources = {}
        self.operations = {}
        self.inserts = {}
        """The request for each instance, by its path."""
        self._answered = {}
        self.meter = Quotas(self.listing)
        self.quotas, self.usage = self.meter.limits, self.meter.used_by_others
        self.mishaps = []
        """Names in MISHAPS. Each request for an instance meets the first that is left."""
        self.image_version = 1
        self.serial = itertools.count(1)
        self.hosts = itertools.count(2)

    def listing(self, collection, project=None):
        return [
            resource
            for path, resource in self.resources.items()
            if path.split("/")[-2] == collection and project in (None, path.split("/")[1])
        ]

    def get(self, link):
        if path_of(link) not in self.resources:
            raise not_found(path_of(link))
        return self.resources[path_of(link)]

    def handle(self, request):
        _, collection, action = request.action.split(".")
        path, values = request.path.removeprefix("/compute/v1/"), request.values
        if collection.endswith("Operations"):
            return self.operations[values["operation"]]
        if action == "aggregatedList" and collection in ("machineTypes", "acceleratorTypes"):
            return self._offer(collection, request.query["filter"].split('"')[1])
        is_baked = collection == "images" and (action in ("insert", "list") or last(path).startswith("gpupool-"))
        if collection == "images" and action == "insert":
            request.body.update(self._from_disk(request.body["sourceDisk"], request.query.get("forceCreate")))
        if collection in ("projects", "regions", "zones", "images", "machineTypes", "diskTypes") and not is_baked:
            return self._describe(collection, path, values)
        if action == "get":
            return self.get(path)
        if action == "list":
            items = self.listing(collection, values["project"])
            return {"items": [item for item in items if path in item["selfLink"]]}
        if action == "aggregatedList":
            return self._aggregate(collection, values["project"], request.query)
        if action.endswith("IamPolicy"):
            target = path_of(self.get(path.rpartition("/")[0])["selfLink"])
            return self.iam.policy(target, request.body["policy"] if action[0] == "s" else None)
        # A request that is repeated with its id gets the first one's operation, and makes nothing.
        token = request.query.get("requestId") or object()
        if token not in self._answered:
            self._answered[token] = self._operate(action, path, values, request.body)
        return self._answered[token]

    def _operate(self, action, path, values, body):
        try:
            return self._operation(values, self._change(action, path, body))
        except Failure as failure:
            error = {"errors": [{"code": failure.code, "message": str(failure)}]}
            return self._operation(values, path, error=error, httpErrorStatusCode=503)

    def _from_disk(self, link, force):
        """What an image gets from its disk."""
        disk = self.get(link)
        if any(self.get(user)["status"] == "RUNNING" for user in disk["users"]) and force != "true":
            raise Refusal(400, "resourceInUseByAnotherResource", f"The disk resource '{link}' is already being used")
        return {"status": "READY", "diskSizeGb": str(disk["sizeGb"]), "archiveSizeBytes": str(IMAGE_BYTES)}

    def own_image_of(self, instance):
        source = self.get(instance["disks"][0]["source"])["sourceImage"]
        return last(source) if last(source).startswith("gpupool-") else None

    def _check_image(self, wanted):
        image = self.get(wanted["sourceImage"])
        if int(wanted["diskSizeGb"]) < int(image["diskSizeGb"]):
            raise Refusal(400, "invalid", "Requested disk size cannot be smaller than the image size")
        if {"type": "GVNIC"} not in image["guestOsFeatures"]:
            raise Refusal(400, "invalid", "NetworkInterface NicType can only be GVNIC on an image with that feature")

    def _change(self, action, path, body):
        if action == "insert":
            return path_of(self.insert(path, body)["selfLink"])
        if action == "bulkInsert":
            self._bulk_insert(path.removesuffix("/instances/bulkInsert"), body)
        elif action == "delete":
            zone = last(self.get(path).get("zone", ""))
            if "/instances/" in path and self.strikes("delete", zone[:-2], [zone]):
                raise Failure("INTERNAL_ERROR", "Internal error. Please try again or contact Google Support.")
            self.delete(path)
        elif action in ("patch", "update"):
            self.get(path).update(_without_nulls(body))
        else:
            path = path.rpartition("/")[0]
            self._set(self.get(path), action, body)
        return path

    def _bulk_insert(self, zone, body):
        """Make all the instances or none. Unlike one insert, this takes the names of types and policies."""
        names, shared = list(body["perInstanceProperties"]), copy.deepcopy(body["instanceProperties"])
        policies = shared.get("resourcePolicies", [])
        types = [each["initializeParams"]["diskType"] for each in shared["disks"]]
        types += [each["acceleratorType"] for each in shared.get("guestAccelerators", [])]
        if any("/" in each for each in [shared["machineType"], *types, *policies]):
            raise Violation("A bulk insert takes names, and no links")
        if not len(names) == int(body["count"]) == int(body["minCount"]):
            raise Violation("The emulator makes all of a bulk insert, or none")
        region = zone.replace("/zones/", "/regions/")[:-2]
        shared["machineType"] = f"{LINK}{zone}/machineTypes/{shared['machineType']}"
        shared["resourcePolicies"] = [f"{region}/resourcePolicies/{name}" for name in policies]
        made = []
        try:
            for name in names:
                made.append(self.insert(f"{zone}/instances", {**shared, "name": name}))
        except (Failure, Refusal):
            for each in made:
                self.delete(path_of(each["selfLink"]))
            raise

    def _set(self, resource, action, body):
        if action == "setLabels":
            check_labels(body.get("labels"))
            resource["labels"] = body.get("labels", {})
        elif action in ("setMetadata", "setTags", "setScheduling"):
            resource[action[3:].lower()] = _without_nulls(body)
        elif action in ("stop", "start"):
            self.set_status(resource, "TERMINATED" if action == "stop" else "RUNNING")
        else:
            raise Violation(f"The emulator has no {action}")

    def set_status(self, instance, status):
        instance["status"] = status
        self._count_reserved()

    def _count_reserved(self):
        """Only an instance that runs takes room in its reservation."""
        running = [each for each in self.listing("instances") if each["status"] == "RUNNING"]
        taken = [self._reservation_path(each) for each in running if capacity_of(each) == "reserved"]
        for held in self.listing("reservations"):
            held["specificReservation"]["inUseCount"] = str(taken.count(path_of(held["selfLink"])))

    def _operation(self, values, target, **outcome):
        number = str(next(self.serial))
        name = f"operation-{number}"
        scopes = [f"{key}s/{values[key]}" for key in ("zone", "region") if key in values]
        home = f"{LINK}projects/{values['project']}/{scopes[0] if scopes else 'global'}"
        self.operations[name] = self.operations[number] = {
            "name": name,
            "id": number,
            "status": "DONE",
            "selfLink": f"{home}/operations/{name}",
            "targetLink": LINK + target,
            **{key: home for key in ("zone", "region") if key in values},
            **outcome,
        }
        return self.operations[name]

    def _describe(self, collection, path, values):
        described = {"name": last(path), "selfLink": LINK + path}
        if collection == "zones":
            return {**described, "region": f"{LINK}projects/{values['project']}/regions/{last(path)[:-2]}"}
        if collection == "images":
            family = values.get("family") or values["image"].rpartition("-v")[0]
            if family not in FAMILIES.get(values["project"], [family]):
                raise not_found(path)
            name = values.get("image") or f"{family}-v{self.image_version}"
            link = f"{LINK}projects/{values['project']}/global/images/{name}"
            return {"name": name, "family": family, "selfLink": link, "diskSizeGb": "10", "status": "READY"}
        if collection in ("projects", "regions"):
            described["quotas"] = self.meter.listed(values.get("region"))
        return described

    def _offer(self, collection, name):
        """Zones a and b of each region have every type."""
        zones = [f"{region}-{letter}" for region in known_regions("gcp") for letter in "ab"]
        return {"items": {f"zones/{zone}": {collection: [{"name": name, "zone": zone}]} for zone in zones}}

    def reserve(self, zone, machine_type, count, shape=None, **more):
        """A reservation of the user's own. `shape` is what else its instances must have."""
        held = {"count": str(count), "instanceProperties": {"machineType": machine_type, **(shape or {})}}
        if machine_type.startswith(RESERVED_ONLY_AHEAD):
            more["deploymentType"] = "DENSE"
        body = {"name": f"held-{next(self.serial)}", "specificReservationRequired": True, "specificReservation": held}
        return self.insert(f"projects/my-project/zones/{zone}/reservations", {**body, **more})["name"]

    def _aggregate(self, collection, project, query):
        # Pages are short, so that a client that reads only the first one is found out.
        # The token names the last item, not a position, which would skip items when earlier ones are deleted.
        after, scopes = int(query.get("pageToken", 0)), {}
        items = [item for item in self.listing(collection, project) if int(item["id"]) > after]
        page, rest = items[:2], items[2:]
        for item in page:
            scope = "/".join(path_of(item["selfLink"]).split("/")[2:4])
            scopes.setdefault(scope, {collection: []})[collection].append(item)
        return {"items": scopes, **({"nextPageToken": page[-1]["id"]} if rest else {})}

    def insert(self, collection, body):
        path = f"{collection}/{body['name']}"
        if path in self.resources:
            raise exists(path)
        check_labels(body.get("labels"))
        resource = _without_nulls(copy.deepcopy(body))
        resource.update(
            id=str(next(self.serial)),
            selfLink=LINK + path,
            creationTimestamp=datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="milliseconds"),
        )
        scope = collection.rpartition("/")[0]
        if not scope.endswith("/global"):
            resource["zone" if "/zones/" in scope else "region"] = LINK + scope
        if "network" in resource:
            resource["network"] = self.get(resource["network"])["selfLink"]
        if last(collection) == "subnetworks":
            for other in self.listing("subnetworks"):
                if all(other[key] == resource[key] for key in ("network", "ipCidrRange")):
                    raise Refusal(400, "invalid", f"The range conflicts with {other['name']}")
        if last(collection) == "instances":
            self._check_machine(resource)
            self._connect(resource)
            self._allot(resource, scope)
            self._give_addresses(resource)
            self._boot(resource, scope)
            self.inserts[path] = body
        if "sourceDisk" in body:
            self.on_capture(path_of(self.get(body["sourceDisk"])["users"][0]), body["name"])
        self.resources[path] = resource
        self._count_reserved()
        return resource

    def _check_machine(self, instance):
        check_instance(instance)
        wanted = instance["disks"][0]["initializeParams"]
        if last(wanted["sourceImage"]).startswith("gpupool-"):
            self._check_image(wanted)
        for account in instance.get("serviceAccounts", []):
            self.iam.account(account["email"])
        instance["resourcePolicies"] = [self.get(policy)["selfLink"] for policy in instance.get("resourcePolicies", [])]

    def _connect(self, instance):
        region = last(instance["zone"])[:-2]
        card = instance["networkInterfaces"][0]
        if "subnetwork" in card:
            subnets = [self.get(card["subnetwork"])]
        else:
            network = self.get(card["network"])
            subnets = [each for each in self.listing("subnetworks") if each["network"] == network["selfLink"]]
            subnets = subnets if network.get("autoCreateSubnetworks") else []
        subnet = next((each for each in subnets if last(each["region"]) == region), None)
        if subnet is None:
            raise Refusal(400, "invalid", f"The instance needs a subnetwork in {region}")
        card.update(name="nic0", network=subnet["network"], subnetwork=subnet["selfLink"])

    def _give_addresses(self, instance):
        card, host = instance["networkInterfaces"][0], next(self.hosts)
        card["networkIP"] = f"{self.get(card['subnetwork'])['ipCidrRange'].rpartition('.')[0]}.{host}"
        for access in card.get("accessConfigs", []):
            access.update(natIP=f"198.51.100.{host}", name="external-nat", networkTier="PREMIUM")

    def _allot(self, instance, scope):
        zone, capacity = last(scope), capacity_of(instance)
        if self.mishaps:
            code, text = MISHAPS[self.mishaps.pop(0)]
            account = instance["serviceAccounts"][0]["email"]
            raise Failure(code, text.format(account=account))
        if self.strikes("quota", zone[:-2], [zone]):
            cards = instance.get("guestAccelerators") or [{"acceleratorType": "nvidia-l4"}]
            model = last(cards[0]["acceleratorType"]).replace("tesla-", "").upper().replace("-", "_")
            raise Failure("QUOTA_EXCEEDED", f"Quota '{model}_GPUS' exceeded.  Limit: 0.0 in region {zone[:-2]}.")
        taken = [key for each in self.listing("instances") for key in (last(each["zone"]), capacity_of(each))]
        sold_out = any(taken.count(key) >= self.stock[key] for key in (zone, capacity) if key in self.stock)
        if sold_out:
            raise Failure(
                "ZONE_RESOURCE_POOL_EXHAUSTED",
                f"The zone '{scope}' does not have enough resources available to fulfill the request.  "
                "Try a different zone, or try again later.",
            )
        # GCP words a stockout in two ways.
        if self.strikes("stock", zone[:-2], [zone]):
            raise Failure(
                "ZONE_RESOURCE_POOL_EXHAUSTED_WITH_DETAILS",
                f"A {last(instance['machineType'])} VM instance is currently unavailable in the {zone} zone.",
            )
        if capacity == "reserved":
            reservation = self.get(self._reservation_path(instance))
            check_match(instance, reservation)
            held = reservation["specificReservation"]
            if int(held["inUseCount"]) >= int(held["count"]):
                raise Failure(
                    "ZONE_RESOURCE_POOL_EXHAUSTED",
                    "Specified reservation does not have available resources for the request.",
                )

    def _reservation_path(self, instance):
        name = instance["reservationAffinity"]["values"][0]
        project = (name if "/" in name else path_of(instance["selfLink"])).split("/")[1]
        return f"projects/{project}/zones/{last(instance['zone'])}/reservations/{last(name)}"

    def _boot(self, instance, scope):
        instance.update(status="RUNNING", labelFingerprint="AA==", fingerprint="AA==")
        instance.setdefault("metadata", {})["fingerprint"] = "AA=="
        instance.setdefault("scheduling", {}).setdefault("provisioningModel", "STANDARD")
        for index, attached in enumerate(instance["disks"]):
            wanted = attached.pop("initializeParams")
            if attached.get("type") == "SCRATCH":
                attached.update(deviceName=f"local-ssd-{index - 1}", diskSizeGb="375")
                continue
            disk = {
                "name": instance["name"],
                "sizeGb": wanted.get("diskSizeGb", "10"),
                "type": wanted.get("diskType", "pd-standard"),
                "sourceImage": LINK + path_of(wanted["sourceImage"]),
                "labels": wanted.get("labels", {}),
                "guestOsFeatures": [{"type": "GVNIC"}],
                "users": [instance["selfLink"]],
            }
            source = self.insert(f"{scope}/disks", disk)["selfLink"]
            attached.update(source=source, type="PERSISTENT", deviceName="persistent-disk-0", diskSizeGb=disk["sizeGb"])

    def delete(self, path):
        resource = self.get(path)
        for other in self.resources.values():
            if resource["selfLink"] in _uses(other):
                message = f"The resource '{path}' is already being used by '{path_of(other['selfLink'])}'"
                raise Refusal(400, "resourceInUseByAnotherResource", message)
        del self.resources[path]
        self.iam.policies.pop(path, None)
        for attached in resource.get("disks", []):
            if "source" in attached:
                self.get(attached["source"])["users"] = []
                if attached.get("autoDelete"):
                    self.delete(path_of(attached["source"]))
        self._count_reserved()


def _uses(resource):
    cards = resource.get("networkInterfaces", [])
    return [
        resource.get("network"),
        *resource.get("resourcePolicies", []),
        *(card[key] for card in cards for key in ("network", "subnetwork")),
        *(disk.get("source") for disk in resource.get("disks", [])),
    ]
