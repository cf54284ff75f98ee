"""Which of the caller's files travel."""

import json
from pathlib import Path

import pytest

import gpupool as gp
from gpupool.runner.packing.hints import missing_file_hint
from gpupool.runner.packing.snapshot import Snapshot, take_snapshot
from tests.support.commands import run
from tests.support.pools import Machines


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def git(folder, *steps):
    settings = ["user.name=test", "user.email=test@example.com", "protocol.file.allow=always"]
    for step in steps:
        run("git", *(word for setting in settings for word in ("-c", setting)), *step.split(), cwd=folder)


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


class TestInARepository:
    def test_tracked_files_travel_whatever_is_ignored(self, project):
        write(project.parent / "library", {"data/__init__.py": ""})
        git(project.parent / "library", "init", "add .", "commit -m all")
        write(project, {"logs.py": ""})
        git(project, "init", "add .", "submodule add ../library vendor")
        write(project, {".gitignore": "log*\ndata/\n", "log.txt": "", "vendor/new.py": ""})
        expected = [".gitignore", ".gitmodules", "logs.py", "vendor/data/__init__.py", "vendor/new.py"]
        assert names_in(take_snapshot()) == expected

    def test_every_place_where_git_reads_exclusions_counts(self, project, monkeypatch):
        git(project, "init")
        write(project, {".git/info/exclude": "notes.txt", "notes.txt": "", "key.pem": "", "né 1.py": ""})
        write(project.parent, {"config/git/ignore": "*.pem"})
        monkeypatch.setenv("XDG_CONFIG_HOME", str(project.parent / "config"))
        assert names_in(take_snapshot()) == ["né 1.py"]

    def test_private_files_and_environments_stay_though_git_would_add_them(self, project):
        git(project, "init")
        names = ["a.py", ".env", "my env/pyvenv.cfg", "sub/env/pyvenv.cfg", "sub/env/lib/x.py", "gpupool_runs/1/out"]
        write(project, dict.fromkeys(names, ""))
        assert names_in(take_snapshot()) == ["a.py"]

    def test_a_file_that_was_deleted_and_not_yet_committed_is_gone(self, project):
        write(project, {"a.py": "", "b.py": ""})
        git(project, "init", "add .")
        (project / "b.py").unlink()
        assert names_in(take_snapshot()) == ["a.py"]

    def test_a_repository_that_ignores_the_whole_project_does_not_count(self, project):
        write(project.parent, {".gitignore": "*"})
        git(project.parent, "init")
        write(project, {"pyproject.toml": "", "a.py": ""})
        assert names_in(take_snapshot()) == ["a.py", "pyproject.toml"]

    def test_a_repository_that_git_cannot_read_is_an_error_in_its_words(self, project):
        git(project, "init")
        write(project, {".git/index": "damaged"})
        with pytest.raises(gp.SpecError, match="(?s)git cannot list the files.*index"):
            take_snapshot()


@pytest.mark.parametrize(
    "said",
    [
        "FileNotFoundError: [Errno 2] No such file or directory: 'data/train.csv'",
        "FileNotFoundError: data/train.csv not found.",
        "RuntimeError: unable to open file </nodes/0/work/0a1b/project/data/train.csv> in read-only mode",
        "cat: data/train.csv: No such file or directory",
        'OSError: The path "./data/train.csv" does not exist',
    ],
)
def test_any_complaint_about_an_ignored_file_gets_a_hint(project, said):
    write(project, {".gitignore": "data", "data/train.csv": ""})
    assert missing_file_hint(said).startswith("data/train.csv exists here, but it is ignored")


def test_a_file_that_was_sent_gets_no_hint(project):
    write(project, {"data/train.csv": ""})
    assert missing_file_hint("KeyError: column x not found in data/train.csv") == ""
