"""The volumes' bucket and the nodes' access to volumes, on both clouds."""

import pytest

import gpupool as gp
from gpupool.clouds.buckets import ForeignBucket, NoSuchBucket
from gpupool.clouds.provider import account_for
from gpupool.stack.accounts import Accounts
from gpupool.stack.volumes import ensure_bucket, remove_bucket_if_empty, volumes_of
from tests.support.buckets import SCHEMES, create_bucket, object_store
from tests.support.clouds import REGIONS, stack_of
from tests.support.commands import gpupool
from tests.support.volumes import bucket_of, check_pyarrow

AUTO = {"volumes": {"models": "auto"}}
CREATE = {"aws": "s3:PUT", "gcp": "storage.buckets.insert"}


def models_of(stack):
    return volumes_of(stack)["models"]


def put_before_up(cloud, **pool):
    """Write a file to the volume `models` of the stack `lab`, and return the volume."""
    stack = stack_of(cloud, limits=AUTO, **pool)
    volume = ensure_bucket(stack, models_of(stack))
    object_store(cloud, bucket_of(volume)).put("models/weights", b"1")
    return volume


def check_settings(cloud, bucket):
    """It is private, and its one rule aborts unfinished uploads."""
    if cloud.name == "aws":
        (rule,) = cloud.client("s3").get_bucket_lifecycle_configuration(Bucket=bucket)["Rules"]
        assert rule["AbortIncompleteMultipartUpload"] == {"DaysAfterInitiation": 1} and "Expiration" not in rule
        return
    settings = cloud.storage.buckets[bucket]
    assert [rule["action"]["type"] for rule in settings["lifecycle"]["rule"]] == ["AbortIncompleteMultipartUpload"]
    assert settings["iamConfiguration"]["publicAccessPrevention"] == "enforced"


def sweep(cloud, *arguments):
    return gpupool("sweep", "--cloud", cloud.name, "--region", REGIONS[cloud.name][0], "--yes", *arguments)


def test_looking_for_a_volume_makes_nothing(cloud):
    assert models_of(stack_of(cloud, limits=AUTO)).kept_on == cloud.name
    assert cloud.leftovers() == []


def test_a_new_bucket_is_private_and_lets_nothing_expire(cloud):
    check_settings(cloud, bucket_of(put_before_up(cloud)))


def test_a_bucket_whose_creation_got_no_answer_is_found_and_set_up(cloud):
    cloud.answers_to_lose.add(CREATE[cloud.name])
    volume = put_before_up(cloud)
    assert not cloud.answers_to_lose and cloud.leftovers() == [f"buckets/{bucket_of(volume)}"]
    check_settings(cloud, bucket_of(volume))


def test_a_set_up_that_was_cut_short_is_finished(aws):
    stack = stack_of(aws, limits=AUTO)
    create_bucket(aws, bucket_of(models_of(stack)))
    check_settings(aws, bucket_of(ensure_bucket(stack, models_of(stack))))


def test_a_colleague_in_another_region_finds_the_same_bucket(cloud, tmp_path, monkeypatch):
    volume = put_before_up(cloud)
    monkeypatch.setenv("GPUPOOL_HOME", str(tmp_path / "colleague"))
    assert put_before_up(cloud, regions=REGIONS[cloud.name][1]) == volume
    assert volume.region == REGIONS[cloud.name][0]


@pytest.mark.parametrize("is_open", [False, True])
def test_another_accounts_bucket_of_that_name_is_refused(cloud, is_open):
    stack = stack_of(cloud, limits=AUTO)
    volume = models_of(stack)
    cloud.create_foreign_bucket(bucket_of(volume), REGIONS[cloud.name][0], is_open)
    for use in (lambda: volumes_of(stack), lambda: ensure_bucket(stack, volume)):
        with pytest.raises(ForeignBucket, match="does not belong to the .* Rename the stack"):
            use()


def test_the_bucket_goes_only_once_it_is_empty(cloud):
    stack, volume = stack_of(cloud, limits=AUTO), put_before_up(cloud)
    assert not remove_bucket_if_empty(stack, volume)
    object_store(cloud, bucket_of(volume)).delete("models/weights")
    assert remove_bucket_if_empty(stack, volume) and cloud.leftovers() == []


def test_a_bucket_of_the_users_own_is_never_removed(cloud):
    create_bucket(cloud, "lab-data")
    stack = stack_of(cloud, limits={"volumes": {"models": f"{SCHEMES[cloud.name]}://lab-data"}})
    assert not remove_bucket_if_empty(stack, models_of(stack)) and cloud.leftovers() == ["buckets/lab-data"]


def test_a_volume_that_the_definition_has_dropped_can_still_be_found(cloud):
    volume = put_before_up(cloud)
    assert volumes_of(stack_of(cloud)) == {"models": volume}


def test_the_volumes_of_a_stack_that_is_long_gone_can_be_found_by_its_name(aws, gcp):
    volume = put_before_up(gcp)
    assert volumes_of(gp.Stack("lab")) == {"models": volume}
    with pytest.raises(gp.SpecError, match="There is no stack other here"):
        volumes_of(gp.Stack("other"))


def test_sweep_names_the_volumes_of_a_stack_that_is_long_gone_and_keeps_them(cloud):
    volume = put_before_up(cloud)
    done = sweep(cloud)
    assert f"`gpupool volume rm lab NAME` deletes one.\n  models: {volume.url} in {volume.region}" in done.stdout
    assert "Nothing was removed" in done.stderr and cloud.leftovers() == [f"buckets/{bucket_of(volume)}"]


def test_a_stack_with_no_pool_on_a_cloud_still_has_credentials_there(cloud):
    assert Accounts("0123456789ab", []).credentials(cloud.name).keys() >= {"Token"}


def test_the_region_of_a_bucket_is_known_even_if_it_is_another_accounts(aws):
    aws.create_foreign_bucket("their-data", "eu-west-1", is_open=False)
    assert account_for("aws").buckets.signing_region("their-data") == "eu-west-1"


def test_a_bucket_on_gcp_needs_no_region(gcp):
    assert account_for("gcp").buckets.signing_region("lab-data") is None and not gcp.requests


def test_a_volume_in_a_missing_bucket_is_refused(aws):
    with pytest.raises(NoSuchBucket, match="There is no bucket s3://lab-dta. Check its name"):
        volumes_of(stack_of(aws, limits={"volumes": {"corpus": "s3://lab-dta/corpus"}}))


@pytest.mark.long
def test_a_node_can_use_pyarrow_in_the_stacks_folder_of_a_bucket_of_the_users_own(aws):
    create_bucket(aws, "gpupool-results")
    stack_of(aws, limits={"storage": "s3://gpupool-results/team/a"}).apply()
    check_pyarrow(aws, aws.instances()[0], gp.attach("lab").inventory.storage["aws"].url)
