"""A cloud pool's head logging in to a node that it has launched, against a real sshd."""

import pytest

from gpupool.node.head.cloud import logins
from tests.support.sshd import Sshd, new_key
from tests.support.values import node_settings

ADDRESS = "127.0.0.22"


def test_a_head_sends_nothing_to_a_machine_with_another_host_key(tmp_path, monkeypatch):
    # A head has these beside its program, and this process has no program.
    monkeypatch.setattr(logins, "_libraries", dict)
    host = Sshd(tmp_path / "hosts/impostor", new_key(tmp_path / "key"), settings=f"ListenAddress {ADDRESS}:22")
    try:
        with pytest.raises(logins.NoLogin, match="Host key verification failed"):
            logins.start_agent(node_settings(host=ADDRESS), logins.new_host_key()[1], tmp_path / "key")
        # With its own key the login gets as far as the user, whom this host lacks.
        with pytest.raises(logins.NoLogin, match="Permission denied"):
            logins.start_agent(node_settings(host=ADDRESS), host.host_key, tmp_path / "key")
    finally:
        host.stop()
