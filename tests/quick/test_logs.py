"""gpupool's own log, and a node's list of events."""

import ast
import logging
import os
from pathlib import Path

import click
import pytest

import gpupool as gp
from gpupool.cli import app
from gpupool.node.head import event_log
from gpupool.protocol.events import EventKind
from gpupool.util import log as own_log
from tests.support.commands import gpupool

log = logging.getLogger("gpupool.test")


@pytest.fixture
def log_file(project):
    return Path(os.environ["GPUPOOL_HOME"], "logs", "gpupool.log")


def test_an_ignored_exception_leaves_a_line(log_file, monkeypatch):
    monkeypatch.setitem(globals(), "__name__", "gpupool.test")
    with own_log.ignoring("counting", ValueError):
        int("seven")
    assert "gpupool.test: Ignored while counting: ValueError: invalid literal" in log_file.read_text()


def test_an_exception_of_another_kind_is_not_ignored():
    with pytest.raises(ValueError), own_log.ignoring("counting", KeyError):
        int("seven")


def test_the_log_has_a_limit_and_keeps_the_latest_lines(log_file):
    for number in range(20):
        log.info("%s line %d", "x" * (own_log.FILE_BYTES // 4), number)
    sizes = [path.stat().st_size for path in log_file.parent.iterdir()]
    assert len(sizes) == 1 + own_log.OLDER_FILES and max(sizes) <= own_log.FILE_BYTES
    assert log_file.read_text().endswith("line 19\n")


def test_a_password_in_a_url_is_not_logged(log_file):
    log.info("Fetching %s", "https://ada:hunter2@example.com/simple")
    assert "https://***@example.com" in log_file.read_text()


def test_a_log_that_cannot_be_written_stops_nothing_and_prints_nothing(log_file, capsys):
    log_file.mkdir(parents=True)
    log.info("Lost")
    assert capsys.readouterr().err == ""


def test_every_command_has_the_verbose_flag():
    def lacking(command, name):
        context = click.Context(command)
        if isinstance(command, click.Group):
            inner = {key: command.get_command(context, key) for key in command.list_commands(context)}
            return [each for key, sub in inner.items() for each in lacking(sub, key)]
        return [] if any("-v" in parameter.opts for parameter in command.get_params(context)) else [name]

    # The engine has a `-v` of its own.
    assert lacking(app, "gpupool") == ["pulumi"]


@pytest.mark.parametrize("arguments", [["-v", "plan"], ["plan", "-v"], ["plan"]])
def test_verbose_shows_the_log(project, arguments):
    said = gpupool(*arguments, "missing", "--offline", code=2).stderr
    assert ("The command failed." in said) == ("-v" in arguments)


def test_no_handler_drops_every_exception_without_a_word():
    """A handler of one narrow kind may be the answer to a question. One of these kinds never is."""
    broad = {"BaseException", "Exception", "GpuPoolError", "NodeError", "ProvisionError", "CouldNotLook", "Refused"}
    silent = []
    for path in Path(gp.__file__).parent.rglob("*.py"):
        for handler in [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ExceptHandler)]:
            caught = {node.id for node in ast.walk(handler.type or ast.Name("Exception")) if isinstance(node, ast.Name)}
            body = [node for statement in handler.body for node in ast.walk(statement)]
            names = {node.id for node in body if isinstance(node, ast.Name)}
            tells = names & {handler.name, "log", "say", "traceback"} or any(isinstance(n, ast.Raise) for n in body)
            if caught & broad and not tells:
                silent.append(f"{path}:{handler.lineno}")
    assert silent == []


def test_events_are_read_by_subject_from_the_last(tmp_path):
    events = event_log.EventLog(tmp_path)
    for number in range(6):
        events.add(EventKind.QUEUED, f"job-{number % 2}", str(number))
    assert [event.detail for event in event_log.EventLog(tmp_path).read("job-1", last=2)] == ["3", "5"]


def test_the_oldest_events_go_at_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(event_log, "FILE_BYTES", 1000)
    events = event_log.EventLog(tmp_path)
    for number in range(100):
        events.add(EventKind.QUEUED, "job", str(number))
    kept = [int(event.detail) for event in events.read(None, last=100)]
    assert 5 < len(kept) < 30 and kept == list(range(100 - len(kept), 100))


def test_an_event_that_a_crash_cut_short_spoils_no_other(tmp_path):
    (tmp_path / "events.jsonl").write_text('{"at": 1, "ki')
    event_log.EventLog(tmp_path).add(EventKind.LOST, "job")
    assert [event.kind for event in event_log.EventLog(tmp_path).read(None, last=9)] == [EventKind.LOST]
