"""Refuses what a quick test may not do: import torch or Ray, run a program in .tools, or reach beyond loopback.

While a quick test runs, this folder is on PYTHONPATH, so every Python that the test starts loads this file too.
Each refusal is also written to a file, which fails the test even if something catches the exception.
"""

import os
import sys

REFUSALS_VARIABLE = "QUICK_TEST_REFUSALS"
HEAVY_PACKAGES = ("torch", "ray")
FOLDER = os.path.dirname(os.path.abspath(__file__))
TOOLS = os.path.realpath(os.path.join(FOLDER, "..", "..", "..", ".tools"))


def _is_loopback(host):
    import ipaddress

    if host in (None, "", "localhost", os.uname().nodename):
        return True
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return False
    return address.is_loopback or address.is_unspecified


def _check_import(name, *_):
    package = name.partition(".")[0]
    return f"imports {package}" if package in HEAVY_PACKAGES else None


def _check_program(program, *_):
    path = os.path.realpath(os.fsdecode(program))
    return f"runs {path}" if path.startswith(TOOLS + os.sep) else None


def _check_host(host, *_):
    name = host.decode() if isinstance(host, bytes) else host
    return None if _is_loopback(name) else f"reaches for {name}"


def _check_address(_socket, address):
    # The address of a Unix socket is a path, and that of a netlink socket a pair of numbers.
    is_internet = isinstance(address, tuple) and isinstance(address[0], str)
    return _check_host(address[0]) if is_internet else None


_CHECKS = {
    "import": _check_import,
    "subprocess.Popen": _check_program,
    "socket.getaddrinfo": _check_host,
    "socket.gethostbyname": _check_host,
    "socket.connect": _check_address,
    "socket.sendto": _check_address,
}


def _audit(event, arguments):
    if event not in _CHECKS or REFUSALS_VARIABLE not in os.environ:
        return
    if refusal := _CHECKS[event](*arguments):
        with open(os.environ[REFUSALS_VARIABLE], "a") as refusals:
            print(refusal, file=refusals)
        raise RuntimeError(f"A quick test {refusal}. Move it out of tests/quick/.")


sys.addaudithook(_audit)
