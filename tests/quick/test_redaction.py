"""What doctor's report hides, and what it must keep to be of use."""

import pytest

import gpupool as gp
from gpupool.doctor.redaction import Redactor
from gpupool.util.keys import ssh_key

POOLS = {
    "lab": {"cloud": "ssh", "hosts": ["ada@gpu7.lab.example:2222"], "jump": "grace@bastion"},
    "train": {
        "cloud": "gcp",
        "project": "acme-research",
        "buckets": ["gs://acme-corpus/books"],
        "image": {"env": {"WANDB": "local-0a1b2c3d"}, "pip": ["lib @ https://${PULL}@git.example/lib.zip"]},
    },
}


@pytest.fixture
def redact(monkeypatch):
    monkeypatch.setenv("MY_SERVICE_TOKEN", "open sesame")
    monkeypatch.setenv("PULL", "swordfish")
    return Redactor(gp.ClusterSpec(pools=POOLS), ["from-the-credentials"])


@pytest.mark.parametrize(
    ("text", "secret"),
    [
        ("User: arn:aws:sts::123456789012:assumed-role/Admin/joan is not authorized", "joan"),
        ("Account 123456789012 is blocked.", "123456789012"),
        ("The key AKIAIOSFODNN7EXAMPLE is unknown", "IOSFODNN7"),
        ("Encoded authorization failure message: Zm9vYmFy-x_1", "Zm9vYmFy"),
        ("GET https://bob:p@ss:w0rd@pypi.example/simple failed", "w0rd"),
        ("git+ssh://bob:hunter2@git.example/lib", "hunter2"),
        ("GET https://conda.example/t/tk-4711/main failed", "tk-4711"),
        ("GET https://files.example?sig=abcdef failed", "abcdef"),
        ("Authorization: Bearer abc.def-123456", "abc.def"),
        ("{'aws_secret_access_key': 'wJalrXUtnFEMI/K7'}", "wJalr"),
        ("login with hf_abcdefghijklmnopqrst", "abcdefgh"),
        (ssh_key("seed", "client")[0], ssh_key("seed", "client")[0].splitlines()[1][:40]),
        ("The resource 'projects/host-net/zones/a' was not found", "host-net"),
        ("robot@other.iam.gserviceaccount.com may not", "other"),
        ("connect to host 203.0.113.9.", "203.0"),
        ("connect to host 2001:db8::7 port 22", "db8"),
        ('File "/home/joan/train.py"', "joan"),
        ("said open sesame twice", "sesame"),
        ("401 for swordfish", "swordfish"),
        ("bad key local-0a1b2c3d", "0a1b2c3d"),
        ("Billing is off for acme-research.", "acme"),
        ("The bucket acme-corpus is missing", "acme"),
        ("Permission denied for ada", "ada"),
        ("Node lab-gpu7-lab-example-2222 is down", "gpu7"),
        ("Could not resolve bastion", "bastion"),
        ("from-the-credentials has no quota", "from-the"),
    ],
    ids=lambda text: text[:20].strip("-"),
)
def test_it_is_hidden(redact, text, secret):
    assert secret not in redact(text) and "***" in redact(text)


@pytest.mark.parametrize(
    "text",
    [
        "1 x NVIDIA L4, driver 580.65.06",
        "Python 3.11.7, torch 2.13.0+cu130 for CUDA 13.0",
        "No solution for nvidia-cudnn-cu12==9.1.0.70 at 12:30:45, in the metadata of the adapter",
        "InsufficientInstanceCapacity: g6.xlarge on-demand in us-east-2a",
        "Run `gpupool down tmp-0a1b2c3d` again.",
    ],
)
def test_it_is_kept(redact, text):
    assert redact(text) == text
