"""Which of the caller's files travel."""

import json
from pathlib import Path

import pytest

import gpupool as gp
from gpupool.runner.snapshot import Snapshot, take_snapshot
from tests.support.pools import Machines


def names_in(snapshot):
    return sorted(name[8:] for name in json.loads(snapshot.manifest) if name.startswith("project/"))


def test_the_snapshot_honours_gitignore_and_says_what_it_left_out(project, capfd, monkeypatch):
    files = [
        "a.py",
        ".env",
        ".git/HEAD",
        "env/pyvenv.cfg",
        "x.log",
        "sub/keep.log",
        "sub/b.tmp",
        "data/in/c.csv",
        "data/big.bin",
    ]
    for name in files:
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).write_bytes(bytes(30_000_000 if "big" in name else 1))
    (project / ".gitignore").write_text("*.log\n/data/\n")
    (project / "sub" / ".gitignore").write_text("!keep.log\n*.tmp\n")
    (project / "sub" / "loop").symlink_to(project)
    plain = [".gitignore", "a.py", "sub/.gitignore", "sub/keep.log"]
    assert names_in(take_snapshot()) == plain
    assert "Left out data (30 MB)" in capfd.readouterr().err
    assert names_in(take_snapshot(["data/in", "*.tmp"])) == sorted([*plain, "data/in/c.csv", "sub/b.tmp"])
    monkeypatch.setenv("GPUPOOL_SNAPSHOT_LIMIT", "10MB")
    with pytest.raises(gp.SpecError, match=r"over the limit of 10MB. The largest files: data/big.bin \(30 MB\)"):
        take_snapshot(["data"])
    with pytest.raises(gp.SpecError, match="names nothing inside the project"):
        take_snapshot(["../elsewhere"])


def test_only_what_changed_is_sent_and_only_to_the_head(project, monkeypatch):
    sent, send = [], Snapshot.send
    monkeypatch.setattr(Snapshot, "send", lambda self, link, digests: (sent.extend(digests), send(self, link, digests)))
    for number in range(20):
        (project / f"{number}.txt").write_text(str(number))
    read = gp.distributed(torch=False)(lambda: Path("7.txt").read_text())
    with Machines(project.parent / "machines", "local", gpus=1).runner():
        assert read.distributed() == ["7"] * 2 and len(sent) == len(set(sent)) > 20
        (project / "7.txt").write_text("edited")
        sent.clear()
        assert read.distributed() == ["edited"] * 2 and len(sent) == 2
