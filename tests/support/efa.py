"""A stand-in for AWS's EFA installer, with libraries that really load."""

import tarfile

from tests.support.commands import run

_INSTALLER = """\
#!/bin/sh
set -e
cp -r amazon /opt/
echo "$*" >/opt/amazon/options
echo /opt/amazon/efa/lib >/etc/ld.so.conf.d/000_efa.conf
"""


def library(path, *needs):
    """An empty shared library that depends on those at `needs`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    options = ["-shared", f"-Wl,-soname,{path.name},--no-as-needed", "-o", path, *needs]
    run("gcc", *options, "-x", "c", "/dev/null")
    return path


def make_installer(folder):
    """Write `folder/efa.tar.gz`. As in AWS's, the plugin needs libfabric, which lies in another folder."""
    contents = folder / "aws-efa-installer"
    fabric = library(contents / "amazon/efa/lib/libfabric.so.1")
    library(contents / "amazon/ofi-nccl/lib/libnccl-net-ofi.so", fabric)
    (contents / "amazon/efa/bin").mkdir()
    for name, text in {"efa_installer.sh": _INSTALLER, "amazon/efa/bin/fi_info": "#!/bin/sh\n"}.items():
        (contents / name).write_text(text)
        (contents / name).chmod(0o755)
    with tarfile.open(folder / "efa.tar.gz", "w:gz") as archive:
        archive.add(contents, contents.name)
    return folder / "efa.tar.gz"
