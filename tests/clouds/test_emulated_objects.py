"""The emulators' objects, as obstore sees them."""

import pytest
from obstore.exceptions import GenericError, PreconditionError

from tests.emulators.gcp_xml import LEAST_PART_BYTES
from tests.support.buckets import create_bucket, object_store


@pytest.fixture
def store(cloud):
    create_bucket(cloud, "things")
    opened = object_store(cloud, "things")
    opened.put("digits", b"0123456789")
    return opened


def test_a_range_gives_its_bytes_and_stops_at_the_end(store):
    assert bytes(store.get_range("digits", start=2, end=5)) == b"234"
    assert bytes(store.get_range("digits", start=8, end=50)) == b"89"


def test_a_range_past_the_end_is_refused(store):
    with pytest.raises(GenericError, match="416"):
        store.get_range("digits", start=10, end=20)


def test_head_gives_the_size(store):
    assert store.head("digits")["size"] == 10


def test_a_read_on_condition_fails_once_the_object_has_changed(store):
    condition = {"if_match": store.head("digits")["e_tag"], "range": (0, 2)}
    assert bytes(store.get("digits", options=condition).bytes()) == b"01"
    store.put("digits", b"9876543210")
    with pytest.raises(PreconditionError):
        store.get("digits", options=condition)


@pytest.mark.parametrize("size", [3, LEAST_PART_BYTES + 1])
def test_an_upload_a_read_and_a_listing_agree_on_the_etag(store, size):
    etag = store.put("new/file", bytes(size), chunk_size=LEAST_PART_BYTES)["e_tag"]
    (listed,) = store.list("new").collect()
    assert etag and listed["e_tag"] == store.get("new/file").meta["e_tag"] == etag


def test_a_long_listing_takes_few_requests(gcp):
    create_bucket(gcp, "things")
    for number in range(10_000):
        gcp.storage.store("things", f"small/{number}", b".")
    assert len(object_store(gcp, "things").list().collect()) == 10_000
    assert len(gcp.requests) == 11
