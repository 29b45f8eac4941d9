"""The guard is given a fake resolver and only judges addresses: nothing here opens a connection."""

import pytest

from slackwater.core.addresses import AddressGuard
from slackwater.core.errors import RequestError, StartupError

PUBLIC = "93.184.216.34"
PRIVATE = [
    *("127.0.0.1", "10.1.2.3", "172.16.0.1", "192.168.0.1", "169.254.0.7", "100.64.0.1", "0.0.0.0", "224.0.0.1"),
    *("192.0.0.100", "::1", "::", "fe80::1", "fd00::1", "fec0::1", "ff0e::1"),
    *("::ffff:127.0.0.1", "::127.0.0.1", "64:ff9b::a00:1", "2002:a00:1::"),
]


def guard(allow=(), **names):
    return AddressGuard(allow, resolver=names.__getitem__)


@pytest.mark.parametrize("address", PRIVATE)
def test_an_address_that_is_not_public_is_refused_written_out_or_behind_a_name(address):
    url = f"http://[{address}]/" if ":" in address else f"http://{address}/"
    with pytest.raises(RequestError, match="--webhook-allow"):
        guard().check(url, trusted=False)
    with pytest.raises(RequestError):
        guard(hook=[address]).resolve("http://hook/", trusted=False)
    guard().check(url, trusted=True)
    assert len(guard(hook=[address]).resolve("http://hook/", trusted=True)) == 1


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST.", "a.localhost", "127.1", "2130706433", "0x7f.1", "a@127.1"])
def test_other_spellings_of_loopback_are_refused_without_dns(host):
    with pytest.raises(RequestError):
        guard().check(f"http://{host}:9/", trusted=False)
    guard(["127.0.0.0/8"]).check(f"http://{host}:9/", trusted=False)


def test_only_the_permitted_addresses_of_a_name_are_returned():
    names = {"hook": ["10.0.0.1", PUBLIC, "192.168.0.9"]}
    guard().check("https://hook/", trusted=False)
    assert guard(**names).resolve("https://hook/", trusted=False) == [PUBLIC]
    assert guard(["10.0.0.0/8"], **names).resolve("https://hook/", trusted=False) == ["10.0.0.1", PUBLIC]
    assert guard(["Hook"], **names).resolve("https://hook/", trusted=False) == names["hook"]


@pytest.mark.parametrize(
    "start",
    ["", "file://", "http://", "http://a:0", "http://a:99999", "http://[::1", "http://a b", "http://é", "http://a..b"],
)
def test_a_malformed_url_is_refused_without_being_quoted(start):
    with pytest.raises(RequestError, match="`webhook_url` must") as refusal:
        guard().check(f"{start}/hunter2", trusted=True)
    assert "hunter2" not in str(refusal.value)


def test_a_malformed_allow_entry_stops_the_start():
    with pytest.raises(StartupError, match="--webhook-allow"):
        guard(["http://hook/"])
