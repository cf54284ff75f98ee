"""A cloud pool's head with nothing around it: its budget and ttl, its launches and its secrets."""

import json
import os
from dataclasses import replace
from types import SimpleNamespace

import pytest

from gpupool.node.head.cloud import launching
from gpupool.node.head.cloud.allowance import Allowance
from gpupool.node.head.cloud.api import CloudRefusal
from gpupool.node.head.cloud.launching import Launch, Launcher, LaunchRecord
from gpupool.node.head.cloud.secrets import SecretStore
from gpupool.node.host.lifetime import Lifetime
from gpupool.protocol.failures import Refused
from gpupool.protocol.ledger import OVERHEAD_SECONDS
from gpupool.protocol.request import JobSecrets
from gpupool.protocol.rpc import SetLimits
from gpupool.protocol.scaling import LaunchTemplate
from tests.support.values import job_request
from tests.support.watchdogs import simulated

HOUR = 3600


def template(capacity, zone="a"):
    prices = {"usd_per_hour": 10, "ceiling_usd_per_hour": 10}
    return LaunchTemplate(
        machine_type="big", capacity=capacity, zone=zone, request="{}", placement=None, watch="{}", **prices
    )


SPOT, ELSEWHERE, ON_DEMAND = TEMPLATES = [template("spot"), template("spot", "b"), template("on-demand")]


class Bucket(dict):
    def names(self, prefix):
        return [key.removeprefix(prefix) for key in self if key.startswith(prefix)]

    def read_json(self, key):
        return json.loads(self[key])

    def put_bytes(self, key, content):
        self[key] = content


@pytest.fixture
def clock():
    with simulated() as simulation:
        yield simulation


@pytest.fixture
def new_head(tmp_path, clock):
    """Makes the heads of one pool, which cost nothing themselves."""
    bucket = Bucket()

    def make(budget=None, ttl=None):
        root = tmp_path / str(len(os.listdir(tmp_path)))
        root.mkdir()
        lifetime = Lifetime(root)
        lifetime.arm(ttl, None)
        pool = SimpleNamespace(budget_usd=budget, head_ceiling_usd_per_hour=0.001, templates=TEMPLATES)
        vars(pool).update(setups={}, client_key="")
        head = SimpleNamespace(
            name="head", root=root, lifetime=lifetime, cloud_range=pool, scaling=SimpleNamespace(most=2)
        )
        head.settings = SimpleNamespace(name="head", lifetime=ttl, usd_per_hour=0)
        head.stores = SimpleNamespace(stack_bucket=lambda: bucket)
        head.allowance = Allowance(head)
        head.allowance.step()
        return head

    return make


def rent(head, clock, seconds, token):
    head.allowance.begin({token: "node"}, SPOT, 0)
    clock.passed += seconds
    head.allowance.end(token)
    head.allowance.step()


def hours_left(head, clock):
    head.allowance.step()
    return round((head.lifetime.status().pool_ends - clock.time()) / HOUR, 2)


def test_the_budget_counts_the_nodes_that_have_gone(new_head, clock):
    head = new_head(budget=100)
    rent(head, clock, 4 * HOUR, "first")
    head.allowance.begin({"second": "node"}, SPOT, 0)
    assert hours_left(head, clock) == round(6 - OVERHEAD_SECONDS / HOUR, 2)


def test_a_new_head_goes_on_with_the_spend_of_a_lost_one(new_head, clock):
    rent(new_head(budget=100), clock, 9.5 * HOUR, "first")
    allowance = new_head(budget=100).allowance
    assert allowance.promise("one", SPOT, 1) and not allowance.promise("another", SPOT, 1)


def test_a_head_whose_budget_has_run_out_ends(new_head, clock):
    head = new_head(budget=100)
    head.allowance.begin({"first": "node"}, SPOT, 0)
    for seconds, has_ended in [(10 * HOUR - OVERHEAD_SECONDS - 30, False), (60, True)]:
        clock.passed += seconds
        head.allowance.step()
        head.lifetime.enforce()
        assert bool(head.lifetime.ending) == has_ended


def test_a_new_head_keeps_the_deadline_and_the_extension_of_a_lost_one(new_head, clock):
    lost = new_head(ttl=5 * HOUR)
    lost.lifetime.change(replace(SetLimits.keeping(lost.lifetime.status()), extension=HOUR))
    rent(lost, clock, 2 * HOUR, "first")
    assert hours_left(new_head(ttl=5 * HOUR), clock) == 4


def test_the_head_after_one_that_idled_out_starts_the_ttl_anew(new_head, clock):
    idle = new_head(ttl=5 * HOUR)
    idle.lifetime.end("it was idle")
    rent(idle, clock, HOUR, "first")
    assert hours_left(new_head(ttl=5 * HOUR), clock) == 5


def launch_with(head, monkeypatch, *refusals):
    """Run a launch against a cloud that gives these refusals first. Returns it, and the requests."""
    requests, left = [], list(refusals)

    def launch(_pool, request):
        assert Launch.load(head.root / "token.json").record.template == request.template
        requests.append(request)
        if left:
            kind = left.pop(0)
            raise CloudRefusal(kind, kind)
        return ["instance"]

    monkeypatch.setattr(launching, "PAUSES", (0, 0))
    record = LaunchRecord(token="token", nodes={"token": "node"}, host_key=("", ""), untried=[*map(str, TEMPLATES)])
    made = Launch(head.root, record)
    Launcher(head, SimpleNamespace(launch=launch, launch_pause=0), head.allowance, "", lambda: None).run(made)
    return made, requests


def test_a_launch_is_recorded_before_each_template_that_it_tries_in_order(new_head, monkeypatch):
    launch, requests = launch_with(new_head(), monkeypatch, "stock", "quota")
    assert [each.template for each in requests] == TEMPLATES and launch.record.instances == ["instance"]
    assert launch.record.tried == ["big spot in a: stock", "big spot in b: quota"]


def test_job_request_whose_outcome_is_unknown_is_repeated_as_it_was_and_no_other_is_made(new_head, monkeypatch):
    launch, requests = launch_with(new_head(), monkeypatch, *["transient"] * 3)
    assert requests == [requests[0]] * 3 and not launch.refusal.is_final


@pytest.mark.parametrize(("refusals", "is_final"), [(["other"] * 3, True), (["other", "stock", "other"], False)])
def test_a_refusal_is_final_unless_some_template_may_have_room_later(new_head, monkeypatch, refusals, is_final):
    launch, _ = launch_with(new_head(), monkeypatch, *refusals)
    assert launch.refusal.is_final == is_final


def test_a_launch_that_the_budget_cannot_pay_for_never_reaches_the_cloud(new_head, monkeypatch):
    launch, requests = launch_with(new_head(budget=3), monkeypatch)
    assert not requests and launch.refusal.is_final and "too little is left of the budget" in str(launch.refusal)


class Secrets:
    """A cloud's secret store, and a head's jobs."""

    def __init__(self):
        self.written, self.active = [], {}

    def read_secret(self, _pool):
        return self.written[-1] if self.written else None

    def write_secret(self, _pool, text):
        self.written.append(text)

    def store(self):
        return SecretStore(SimpleNamespace(cloud_range=None), self, self)

    def keep(self, token):
        """The key under which a new head stores a job's secret."""
        return self.store().keep(job_request(has_secrets=True), JobSecrets(job={"TOKEN": token}, build={})).secrets_key


def test_the_jobs_of_a_sweep_share_one_stored_set_of_secrets():
    secrets = Secrets()
    assert secrets.keep("same") == secrets.keep("same") and len(secrets.written) == 1


def test_a_full_secret_store_drops_only_what_no_active_job_has():
    secrets = Secrets()
    in_use, unused = secrets.keep("a" * 25_000), secrets.keep("b" * 25_000)
    secrets.active["job"] = SimpleNamespace(request=job_request(secrets_key=in_use))
    secrets.keep("c" * 25_000)
    assert secrets.store().find(in_use).job == {"TOKEN": "a" * 25_000} and secrets.store().find(unused) is None


def test_secrets_that_cannot_fit_are_refused():
    with pytest.raises(Refused, match="can store 60,000 bytes of secrets"):
        Secrets().keep("a" * 60_000)
