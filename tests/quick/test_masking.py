"""Secrets are taken out of logs and errors."""

from hypothesis import given
from hypothesis import strategies as st

from gpupool.node.masking import Masker
from gpupool.protocol.failures import Failure, FailureKind
from gpupool.protocol.job_folder import STDOUT, log_entry, take_entries
from gpupool.protocol.parts import Failed, Log

SECRET = "hf_Zq8/w+Lk3'9x"


@given(st.lists(st.integers(0, 60), max_size=6))
def test_a_secret_is_masked_however_its_writes_are_split(cuts):
    text, masker = f"a {SECRET}{SECRET} b hf_ and hf".encode(), Masker([SECRET])
    ends = [0, *sorted(cuts), len(text)]
    pieces = [log_entry(0, STDOUT, text[start:end]) for start, end in zip(ends, ends[1:], strict=False)]
    log = b"".join(masker.mask(Log(piece)).body for piece in pieces) + masker.rest_of_log()
    assert b"".join(data for *_, data in take_entries(bytearray(log))) == text.replace(SECRET.encode(), b"*" * 15)


def test_a_secret_that_a_message_cuts_short_is_masked():
    report = Failed(Failure(FailureKind.RAISED, f"raised {SECRET[:9]}"))
    assert Masker([SECRET]).mask(report).failure.message == "raised *********"
