"""`frozen` classes compare, hash and print as frozen dataclasses do."""

from dataclasses import field

from gpupool.util.frozen import frozen


@frozen()
class Login:
    name: str
    password: str = field(repr=False)


@frozen()
class OtherLogin(Login):
    pass


def test_they_are_equal_by_class_and_fields():
    logins = {Login("ada", "a"), Login("ada", "a"), Login("ada", "b"), OtherLogin("ada", "a")}
    assert len(logins) == 3 and Login("ada", "a") in logins


def test_a_hidden_field_is_not_printed():
    assert repr(OtherLogin("ada", "secret")) == "OtherLogin(name='ada')"
