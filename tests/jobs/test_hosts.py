"""SSH hosts as people really have them."""

import os
from pathlib import Path

import gpupool as gp
from tests.support.pools import Machines


def test_the_test_hosts_share_no_disk_and_have_a_login_of_their_own(project, signals):
    machines = Machines(project.parent / "machines", "ssh", gpus=1)
    places = [project, signals, *(host.home for host in machines.hosts)]

    @gp.distributed(torch=False)
    def look():
        Path("/tmp/mark").open("x").close()
        return [place.exists() for place in places], os.environ["SHELL"][-4:], os.environ["LD_LIBRARY_PATH"]

    with machines.runner():
        first, second = look.distributed()
    assert first[:2] == ([False, True, True, False], "tcsh") and second[0] == [False, True, False, True]
    assert f"{machines.hosts[0].home}/lib" in first[2].split(":")
