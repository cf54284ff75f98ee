"""How GCP's nodes are launched, and which ones a later `up` keeps, through the real engine and provider."""

import json

import pytest

import gpupool as gp
from tests.support.clouds import sent
from tests.support.user_data import files_in
from tests.support.watchdogs import check_stop_and_restart

pytestmark = pytest.mark.long
N1_SHAPE = {
    "guestAccelerators": [{"acceleratorType": "nvidia-tesla-t4", "acceleratorCount": 1}],
    "minCpuPlatform": "Intel Skylake",
    "localSsds": [{"interface": "SCSI", "diskSizeGb": "375"}] * 2,
}


def by_node(gcp):
    return {each["name"].split("-", 2)[2]: each for each in gcp.compute.listing("instances")}


def test_nodes_start_on_their_reservations_terms_and_only_stopped_ones_are_replaced(gcp, tmp_path):
    zone = "us-central1-a"
    calendar = gcp.compute.reserve(
        zone, "a3-highgpu-8g", 1, deploymentType="DENSE", deleteAtTime="2100-01-01T00:00:00Z"
    )
    first, second = (
        gcp.compute.reserve(zone, "n1-standard-4", 2, N1_SHAPE),
        gcp.compute.reserve(
            zone, "n1-standard-4", 1, {**N1_SHAPE, "minCpuPlatform": "Intel Broadwell", "localSsds": []}
        ),
    )

    def stack(reservation, capacity="spot"):
        pools = {
            "booked": {"cloud": "gcp", "gpu": "h100:8", "reservation": calendar},
            "held": {"cloud": "gcp", "gpu": "t4", "nodes": 2, "reservation": reservation},
            "spot": {"cloud": "gcp", "gpu": "l4", "capacity": capacity},
        }
        return gp.Stack("lab", gp.ClusterSpec(pools=pools, storage="none"))

    gcp.compute.mishaps = ["account not visible", "internal"]
    stack(first).apply()
    before = by_node(gcp)
    assert sorted(before) == ["booked-0", "held-0", "held-1", "spot-0"] and not gcp.compute.mishaps
    assert {each["zone"].rpartition("/")[2] for each in before.values()} == {zone}
    assert [network["mtu"] for network in sent(gcp, "compute.networks.insert")] == [8896]
    booked = before["booked-0"]["scheduling"]
    assert (booked["provisioningModel"], booked["instanceTerminationAction"]) == ("RESERVATION_BOUND", "DELETE")
    # None of these has booted, and there is no ttl.
    limits = {
        (int(each["scheduling"]["maxRunDuration"]["seconds"]), each["scheduling"]["instanceTerminationAction"])
        for each in before.values()
    }
    assert limits == {(7 * 86400, "DELETE")}
    caps = {node.name: (node.backstop_seconds, node.capacity_ends) for node in gp.attach("lab").nodes}
    assert (caps["booked-0"], caps["held-0"]) == ((7 * 86400, 4102444800), (7 * 86400, None))
    (user_data,) = [each.user_data for each in gcp.instances() if each.id.endswith("booked-0")]
    watch = json.loads(files_in(user_data)["/opt/gpupool/watchdog.json"])
    assert (watch["backstop_seconds"], watch["capacity_ends"]) == caps["booked-0"]
    assert before["held-0"]["minCpuPlatform"] == "Intel Skylake"
    assert [disk["interface"] for disk in before["held-0"]["disks"][1:]] == ["SCSI", "SCSI"]
    # The tests' provider is older than this setting, so it is read where Pulumi hands it over.
    (spot,) = (each for each in stack(first).engine.state().resources if each["urn"].endswith(".node.spot-0"))
    assert spot["inputs"]["scheduling"]["preemptionNoticeDuration"] == {"seconds": 120}

    gcp.compute.set_status(before["held-1"], "TERMINATED")
    gcp.compute.set_status(before["spot-0"], "SUSPENDED")
    plan = stack(second).plan()
    assert sorted(plan.doomed_nodes) == ["held-1", "spot-0"]
    stack(second).apply(force=True, plan=plan)
    after = by_node(gcp)
    assert sorted(name for name in after if after[name]["id"] == before[name]["id"]) == ["booked-0", "held-0"]
    assert {each["status"] for each in after.values()} == {"RUNNING"} and not sent(gcp, "compute.instances.stop")
    assert [after[name]["reservationAffinity"]["values"] for name in ("held-0", "held-1")] == [[first], [second]]
    assert after["held-1"]["minCpuPlatform"] == "Intel Broadwell"
    replaced = after["spot-0"]["selfLink"].partition("/v1/")[2]
    assert gcp.iam.allows(after["spot-0"]["serviceAccounts"][0]["email"], "compute.instances.delete", replaced)

    # Another kind of capacity still takes a new node, and nothing else is left to change.
    plan = stack(second, "on-demand").plan()
    assert plan.doomed_nodes == ["spot-0"] and all(
        ".pool.spot." in step.name or ".limits" in step.name for step in plan.changes
    )

    (booked,) = [each for each in gcp.instances() if each.id.endswith("booked-0")]
    check_stop_and_restart(gcp, stack(second), booked, tmp_path / "node")
