"""Makes an installed torch or Ray look like a later release, in which a private part has another name."""

_SITECUSTOMIZE = """
import sys
from importlib.machinery import PathFinder, SourceFileLoader

REPLACEMENTS = {replacements!r}


class Altered(SourceFileLoader):
    def get_code(self, name):
        source = self.get_source(name)
        for old, new in REPLACEMENTS[name].items():
            if old not in source:
                raise SystemExit(f"{{name}} no longer has {{old}}, so this test alters nothing")
            source = source.replace(old, new)
        return self.source_to_code(source, self.path)


class Finder:
    @staticmethod
    def find_spec(name, path, target=None):
        if name not in REPLACEMENTS:
            return None
        spec = PathFinder.find_spec(name, path)
        spec.loader = Altered(name, spec.origin)
        return spec


sys.meta_path.insert(0, Finder)
"""


def altered(folder, replacements):
    """Variables under which every Python imports these modules with this text replaced in their source.

    `replacements` maps a module's name to a mapping from old text to new. The installed files stay as they are.
    """
    folder.mkdir(parents=True)
    (folder / "sitecustomize.py").write_text(_SITECUSTOMIZE.format(replacements=replacements))
    return {"PYTHONPATH": str(folder)}
