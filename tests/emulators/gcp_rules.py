"""What Compute Engine demands of labels and instances, beyond what its discovery document says."""

import re

from tests.emulators.gcp_discovery import Refusal, Violation

WITH_GPUS = ("a2-", "a3-", "a4-", "g2-", "g4-")
HYPERDISK_ONLY = ("a3-ultra", "a4-", "g4-")
GVNIC_ONLY = ("a3-", "a4-", "g4-")


def last(link):
    return link.rpartition("/")[2]


def path_of(link):
    return link[link.index("projects/") :] if "projects/" in link else link


def capacity_of(instance):
    if instance.get("reservationAffinity", {}).get("consumeReservationType") == "SPECIFIC_RESERVATION":
        return "reserved"
    model = instance.get("scheduling", {}).get("provisioningModel")
    return {"SPOT": "spot", "FLEX_START": "flex-start"}.get(model, "on-demand")


def check_labels(labels):
    for key, value in (labels or {}).items():
        if not re.fullmatch(r"[a-z][a-z0-9_-]{0,62}", key) or not re.fullmatch(r"[a-z0-9_-]{0,63}", value):
            raise Violation(f"Invalid label {key!r}: {value!r}")


def check_instance(instance):
    machine, scheduling = last(instance["machineType"]), instance.get("scheduling", {})
    disk_type = last(instance["disks"][0]["initializeParams"].get("diskType", "pd-standard"))
    has_gpu = instance.get("guestAccelerators") or machine.startswith(WITH_GPUS)
    action = scheduling.get("instanceTerminationAction")
    spot, limit = capacity_of(instance) == "spot", scheduling.get("maxRunDuration")
    bound = scheduling.get("provisioningModel") == "RESERVATION_BOUND"
    flex = capacity_of(instance) == "flex-start"
    affinity = instance.get("reservationAffinity", {}).get("consumeReservationType")
    rules = {
        "Flex-start needs a run limit of at most 7 days": flex and not (limit and int(limit["seconds"]) <= 7 * 86400),
        "Flex-start uses no reservation": flex and affinity != "NO_RESERVATION",
        "Instances with guest accelerators do not support live migration": has_gpu
        and scheduling.get("onHostMaintenance") != "TERMINATE",
        f"{disk_type} disk type cannot be used by {machine} machine type": (
            machine.startswith(HYPERDISK_ONLY) and not disk_type.startswith("hyperdisk")
        ),
        f"{machine} needs gVNIC": machine.startswith(GVNIC_ONLY)
        and instance["networkInterfaces"][0].get("nicType") != "GVNIC",
        "Spot instances cannot restart automatically": spot and scheduling.get("automaticRestart"),
        "A run limit needs a termination action": limit and not action,
        "A termination action needs spot, a reservation's end or a run limit": action and not (spot or bound or limit),
        "A reservation-bound instance needs a termination action": bound and not action,
        "A reservation-bound instance must name its reservation": bound and capacity_of(instance) != "reserved",
        "A run limit lies between 30 seconds and 120 days": limit and not 30 <= int(limit["seconds"]) <= 120 * 86400,
        "N1 takes no compact placement": machine.startswith("n1-") and instance.get("resourcePolicies"),
    }
    for message, broken in rules.items():
        if broken:
            raise Violation(message)


def check_match(instance, reservation):
    shape = reservation["specificReservation"]["instanceProperties"]
    bound = instance.get("scheduling", {}).get("provisioningModel") == "RESERVATION_BOUND"
    ssds = [disk.get("interface", "SCSI") for disk in instance["disks"] if disk.get("type") == "SCRATCH"]
    reserved_ssds = [disk.get("interface", "SCSI") for disk in shape.get("localSsds", [])]
    matches = {
        "machine type": last(instance["machineType"]) == shape["machineType"],
        "provisioning model": bound == (reservation.get("deploymentType") == "DENSE"),
        "minimum CPU platform": instance.get("minCpuPlatform") == shape.get("minCpuPlatform"),
        # The accelerator families bring theirs along, whether or not a test's reservation lists them.
        "local SSDs": ssds == reserved_ssds or (not reserved_ssds and shape["machineType"].startswith(WITH_GPUS)),
        "placement policy": instance["resourcePolicies"] == [*reservation.get("resourcePolicies", {}).values()],
    }
    for what, same in matches.items():
        if not same:
            raise Refusal(400, "invalid", f"The specified reservation does not match the instance's {what}")
