"""Loopback is kept away from the user's proxy."""

import pytest

from gpupool.util.proxy import exempt_loopback

LOOPBACK = "localhost,127.0.0.1,::1"


@pytest.mark.parametrize(
    ("before", "added"),
    [
        ({"no_proxy": "a"}, {}),
        ({"HTTPS_PROXY": "p"}, {"no_proxy": LOOPBACK, "NO_PROXY": LOOPBACK}),
        ({"http_proxy": "p", "NO_PROXY": "a, localhost"}, {"no_proxy": f"a,{LOOPBACK}", "NO_PROXY": f"a,{LOOPBACK}"}),
        ({"http_proxy": "p", "no_proxy": "*"}, {"NO_PROXY": "*", "no_grpc_proxy": LOOPBACK}),
        (
            {"grpc_proxy": "p", "no_grpc_proxy": "b"},
            {"no_proxy": LOOPBACK, "NO_PROXY": LOOPBACK, "no_grpc_proxy": f"b,{LOOPBACK}"},
        ),
    ],
)
def test_loopback_is_added_to_the_users_own_exceptions(before, added):
    env = dict(before)
    exempt_loopback(env)
    assert env == before | added
