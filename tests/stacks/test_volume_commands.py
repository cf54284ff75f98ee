"""`gpupool volume`, and a volume's life through `down` and `up` on SSH hosts."""

import json
import os

import pytest

import gpupool as gp
from tests.support.commands import gpupool
from tests.support.files import texts
from tests.support.packages import write_files
from tests.support.pools import Machines

FILES = {"a.bin": "1", "deep/é b": "22", "empty": ""}


@pytest.fixture
def lab(project):
    """A local stack that is down, whose volume has FILES in `corpus`."""
    write_files(project, {"stacks/lab.yaml": "pools: {main: }\nvolumes: {models: auto}\n"})
    write_files(project.parent / "corpus", FILES)
    gpupool("volume", "put", "lab", "models/corpus", project.parent / "corpus")


def names(path="models"):
    return [each["name"] for each in json.loads(gpupool("volume", "ls", "lab", path, "--json").stdout)]


def test_what_was_put_can_be_got(lab, project):
    assert gpupool("volume", "get", "lab", "models/corpus").stdout == "corpus\n"
    assert texts(project / "corpus") == FILES


def test_putting_again_sends_only_what_has_changed(lab, project):
    (project.parent / "corpus/a.bin").write_text("9")
    assert "Sent 1 file" in gpupool("volume", "put", "lab", "models/corpus", project.parent / "corpus").stderr


@pytest.mark.parametrize(("path", "name"), [("models/x", "x"), ("models/x/", "x/f"), ("models/corpus", "corpus/f")])
def test_a_file_takes_the_name_that_is_given_unless_that_is_a_folder(lab, project, path, name):
    (project / "f").touch()
    gpupool("volume", "put", "lab", path, "f")
    assert name in names()


def test_nothing_is_deleted_without_a_yes(lab):
    assert "Delete 3 files (3 B) of models" in gpupool("volume", "rm", "lab", "models", input="n\n", code=1).stdout
    assert len(names()) == 3


def test_a_folder_is_deleted_and_the_rest_stays(lab):
    gpupool("volume", "rm", "lab", "models/corpus/deep", "--yes")
    assert names() == ["corpus/a.bin", "corpus/empty"]


@pytest.mark.parametrize(
    ("path", "said"), [("model", "Did you mean"), ("models/nowhere", "There is nothing at"), ("models/..", "leads out")]
)
def test_a_path_that_names_nothing_is_refused(lab, path, said):
    assert said in gpupool("volume", "rm", "lab", path, "--yes", code=2).stderr


def test_a_volume_on_hosts_outlives_down_and_is_found_when_they_come_up_in_another_order(project):
    write_files(project, {"write.py": "import os; open('data/' + os.environ['RANK'], 'w').write('x')"})
    machines = Machines(project.parent / "machines", "ssh", gpus=1)
    stack = gp.Stack("lab", machines.spec(volumes={"models": "auto"}))
    stack.up().close()
    gpupool("run", "lab", "--data", "data=volume:models", "--cold", "--", "write.py")
    stack.destroy()
    machines.hosts.reverse()
    with gp.Stack("lab", machines.spec(volumes={"models": "auto"})).up():
        listed = gp.distributed(os.listdir, torch=False, data={"data": "volume:models"}).distributed("data")
    assert list(map(sorted, listed)) == [["0", "1"]] * 2
    gpupool("volume", "rm", "lab", "models", "--yes")
    assert not [path for host in machines.hosts for path in host.home.glob(".gpupool/volumes/*/*")]
    machines.close()


def test_the_command_line_gives_data_and_follows_a_job_to_its_end(lab, project):
    write_files(project, {"duplicate.py": "import shutil; shutil.copytree('in', 'out')"})
    gpupool("up", "lab", "--yes")
    flags = ["--detach", "--cold", "--shared", "--data", "in=volume:models/corpus"]
    job = gpupool("run", "lab", *flags, "--", "duplicate.py").stdout.strip()
    gpupool("fetch", "lab", job, "--follow", "--to", "here")
    assert texts(project / "here/out") == FILES
