"""What bounds the bill of a booted node on AWS, with no client and no agent."""

import json
import time

import pytest

import gpupool as gp
from gpupool.node import watchdog
from tests.support.clouds import definition, sent
from tests.support.commands import gpupool, not_waiting
from tests.support.fleet import Fleet
from tests.support.processes import wait_for
from tests.support.watchdogs import check_stop_and_restart


@pytest.mark.long
def test_a_node_whose_boot_fails_holds_a_lease_that_follows_plain_pulumi_up(aws, project):
    def define(nodes, **limits):
        (project / "stacks" / "lab.yaml").write_text(json.dumps(definition(aws, limits, nodes=nodes).to_data()))

    def limits_of(host):
        return json.loads(host.path("/var/lib/gpupool/node/limits.json").read_text())

    gpupool("init")
    define(1)
    with Fleet(aws, project.parent / "hosts", reaches_runcmd=False) as fleet:
        gp.Stack("lab").apply()
        (renewal, *_) = wait_for(lambda: sent(aws, "scheduler:UpdateSchedule"))
        (first,) = fleet.hosts.values()
        assert limits_of(first)["deadline"] is None and not first.path("/var/lib/gpupool/node/setup").exists()
        (made,) = sent(aws, "scheduler:CreateSchedule")
        assert (renewal["Target"], renewal["ActionAfterCompletion"]) == (made["Target"], "DELETE")

        # As an earlier release left it: another watchdog, whose settings name no schedule.
        source, settings = first.path("/opt/gpupool/watchdog.py"), first.path("/opt/gpupool/watchdog.json")
        older = {
            key: json.loads(settings.read_text())[key] for key in ("cloud", "spot", "lifetime", "idle_seconds", "root")
        }
        settings.write_text(json.dumps(older))
        source.write_text("import time; time.sleep(3600)")
        first.run("systemctl", "restart", "gpupool-watchdog.service")

        define(2, ttl="30m")
        gpupool("pulumi", "up", "--yes", "--skip-preview", env=not_waiting())
        deadline = limits_of(first)["started"] + 1800
        assert [limits_of(host)["deadline"] for host in fleet.hosts.values()] == [deadline] * 2
        lease_end = pytest.approx(deadline + watchdog.ENDING_SECONDS, abs=30)
        wait_for(lambda: [aws.backstop(each) for each in aws.instances()] == [lease_end] * 2)
    aws.run_backstops(time.time())
    check_stop_and_restart(aws, gp.Stack("lab"), first.instance, project.parent / "node")
