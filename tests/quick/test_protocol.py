"""The one encoder, the wire, and what the first release stored."""

import dataclasses
import enum
import json
import pickle
import socket
import types
import typing
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpupool as gp
from gpupool.errors import GpuPoolError
from gpupool.node.job.plan import LaunchPlan
from gpupool.protocol import parts, rpc, transfer
from gpupool.protocol.codec import BadData, decode, encode, read_stored, to_json
from gpupool.protocol.failures import Failure, FailureKind, Refused
from gpupool.protocol.nodes import MemberInfo, NodeSettings
from gpupool.protocol.pickles import StoredUnpickler
from gpupool.protocol.records import JobRecord, load_record
from gpupool.protocol.request import JobPolicy, JobRequest, JobSecrets
from gpupool.protocol.transfer import send_files
from gpupool.protocol.wire import Link, Message, Refusal, Rpc
from gpupool.runner.options import OPTIONS
from gpupool.util.files import Corrupt

STORED = Path(__file__).parents[1] / "stacks" / "stored"
DEFINED = dict.fromkeys(filter(dataclasses.is_dataclass, (vars(rpc) | vars(parts) | vars(transfer)).values()))
MESSAGES = [each for each in [*DEFINED, LaunchPlan] if issubclass(each, Message)]
PLAIN = {
    str: st.text('a"\0é', max_size=3),
    int: st.integers(),
    float: st.floats(allow_nan=False),
    bool: st.booleans(),
    bytes: st.binary(max_size=3),
    type(None): st.none(),
}


def values_of(hint):
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is typing.Literal:
        return st.sampled_from(arguments)
    if origin in (types.UnionType, typing.Union):
        return st.one_of(*map(values_of, arguments))
    if origin is list:
        return st.lists(values_of(arguments[0]), max_size=2)
    if origin is dict:
        return st.dictionaries(PLAIN[str], values_of(arguments[1]), max_size=2)
    if origin is tuple:
        return st.tuples(*map(values_of, arguments))
    if typing.is_typeddict(hint):
        return st.just({"plain": ["data"]})
    if dataclasses.is_dataclass(hint):
        hints = typing.get_type_hints(hint)
        return st.builds(hint, **{field.name: values_of(hints[field.name]) for field in dataclasses.fields(hint)})
    return st.sampled_from(hint) if issubclass(hint, enum.Enum) else PLAIN[hint]


@pytest.fixture
def links():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        yield Link(ours), Link(theirs)


@pytest.mark.parametrize("kind", MESSAGES, ids=lambda kind: kind.__name__)
@settings(max_examples=8)
@given(data=st.data())
def test_a_message_arrives_as_it_was_sent(kind, links, data):
    sender, receiver = links
    message = data.draw(values_of(kind))
    sender.send(message)
    assert repr(receiver.receive(kind)) == repr(message)


def test_every_request_has_an_op():
    assert [kind.__name__ for kind in MESSAGES if issubclass(kind, Rpc) and not kind.op] == []


def test_a_refusal_is_raised_with_its_kind(links):
    sender, receiver = links
    sender.send(Refusal("is busy", FailureKind.BUSY))
    assert pytest.raises(Refused, receiver.receive, rpc.Pong).value.kind is FailureKind.BUSY


def test_a_message_that_does_not_belong_there_is_an_error(links):
    sender, receiver = links
    sender.send(parts.Done())
    with pytest.raises(BadData, match="op 'done'"):
        receiver.receive(parts.Go, parts.Stop)


@pytest.mark.parametrize("name", ["../link.pem", "/etc/hostname"])
def test_the_other_end_cannot_ask_for_a_file_outside_the_folder(links, tmp_path, name):
    with pytest.raises(GpuPoolError, match="points outside its folder"):
        send_files(links[0], tmp_path, [name])


def test_a_key_from_a_later_release_is_ignored():
    assert decode(Failure, {"kind": "node", "message": "went", "colour": "red"}) == Failure(FailureKind.NODE, "went")


def test_a_field_that_is_none_by_default_is_not_sent_to_an_agent_that_would_refuse_it():
    assert encode(rpc.Ping("main-0", 1)) == {"op": "ping", "name": "main-0", "idle_for": 1}


def test_secrets_are_not_shown_when_a_message_is():
    assert "hunter2" not in repr(JobSecrets({"TOKEN": "hunter2"}, {"INDEX": "hunter2"}))


def test_the_options_that_reach_the_nodes_have_one_name_and_default_on_both_sides():
    policy = {field.name: field.default for field in dataclasses.fields(JobPolicy)}
    # The default of `retries` is the pool's, and the request has that.
    assert policy == {name: OPTIONS[name].default for name in policy} | {"retries": 0}


def stored(name):
    paths = sorted(STORED.rglob(name))
    assert paths
    return paths


def holds(whole, part):
    if isinstance(part, dict):
        return all(holds(whole.get(key), value) for key, value in part.items())
    return whole == part


@pytest.mark.parametrize(("kind", "name"), [(JobRecord, "record.json"), (NodeSettings, "settings.json")])
def test_what_the_first_release_stored_is_written_back_whole(kind, name):
    for path in stored(name):
        assert holds(json.loads(to_json(read_stored(kind, path))), json.loads(path.read_text())), path


def test_the_first_releases_requests_open_whole():
    for path in stored("request.json"):
        request, before = read_stored(JobRequest, path), json.loads(path.read_text())
        derived = {"service": request.kind.is_service, "each_slot": request.ranks_for(2) == 2}
        assert holds(json.loads(to_json(request)) | derived, before), path


def test_the_first_releases_members_open_whole():
    for member in [each for path in stored("members.json") for each in json.loads(path.read_text())]:
        assert encode(decode(MemberInfo, member)) == member


@pytest.mark.parametrize("damage", [{"state": "asleep"}, {"error": "text"}, {"usage": []}, {"unfetched": 3}])
def test_a_record_of_the_wrong_shape_is_corrupt(damage):
    with pytest.raises(Corrupt, match="here/record.json"):
        load_record(json.loads(stored("record.json")[0].read_text()) | damage, "here/record.json")


def test_a_record_of_a_newer_format_is_refused():
    with pytest.raises(Refused, match="format 3.*Upgrade gpupool"):
        load_record({"format": 3}, "record.json")


@pytest.mark.parametrize(
    ("module", "name"),
    [("decorators", "Function"), ("options", "Options"), ("launcher", "launch"), ("runner.mapping", "MapError")],
)
def test_a_pickle_finds_what_has_moved_since_it_was_stored(module, name, tmp_path):
    (tmp_path / "call").write_bytes(pickle.GLOBAL + f"gpupool.{module}\n{name}\n".encode() + pickle.STOP)
    with (tmp_path / "call").open("rb") as file:
        found = StoredUnpickler(file).load()
    assert found.__name__ == name and found.__module__.startswith(f"{gp.__name__}.")
