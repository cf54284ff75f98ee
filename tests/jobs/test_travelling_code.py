"""The caller's modules and files, as a job finds them."""

import importlib
import sys
import zipfile
from pathlib import Path

import pytest

import gpupool as gp


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def test_every_module_that_the_function_uses_travels_however_it_is_laid_out(pool, project, monkeypatch):
    elsewhere = project.parent / "elsewhere"
    write(project, {".gitignore": "*_pb2.py", "user.py": "import made_pb2\nWORD = made_pb2.WORD"})
    write(project, {"made_pb2.py": "WORD = 'ignored'"})
    write(elsewhere, {"space/inner/part.py": "WORD = 'namespace'", "late.py": "WORD = 'not loaded yet'"})
    write(elsewhere, {"package/__init__.py": "", "package/word.txt": "data file", "unused.py": ""})
    write(project.parent, {"shared/__init__.py": "from .inner import WORD", "shared/inner.py": "WORD = 'link'"})
    (project / "linked").symlink_to(project.parent / "shared")
    monkeypatch.syspath_prepend(elsewhere)
    monkeypatch.syspath_prepend(project)
    part = importlib.import_module("space.inner.part")

    @gp.function
    def words():
        import late
        import linked
        import package
        import user

        data = Path(package.__file__).with_name("word.txt").read_text()
        return [user.WORD, part.WORD, late.WORD, linked.WORD, data, importlib.util.find_spec("unused")]

    try:
        assert words() == ["ignored", "namespace", "not loaded yet", "link", "data file", None]
    finally:
        for name in ("space", "space.inner", "space.inner.part"):
            del sys.modules[name]


@pytest.mark.parametrize("place", ["ignored.zip", "../elsewhere.zip"])
def test_a_module_in_an_archive_on_the_path_travels(pool, project, monkeypatch, place):
    write(project, {".gitignore": "*.zip"})
    with zipfile.ZipFile(project / place, "w") as archive:
        archive.writestr("zipped.py", f"WORD = {place!r}")
    monkeypatch.syspath_prepend(project / place)
    assert gp.function(lambda: importlib.import_module("zipped").WORD)() == place


def test_a_program_that_misses_an_ignored_file_gets_the_hint(pool, project):
    write(project, {".gitignore": "data", "data/train.csv": ""})
    job = pool.launch("cat", ["data/train.csv"], gpus=1, torch=False)
    with pytest.raises(gp.JobError, match="data/train.csv exists here.*--include"):
        job.attend()
