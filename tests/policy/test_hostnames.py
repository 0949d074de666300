import ipaddress
import socket

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sandbox.policy import hostnames


def test_each_host_has_one_spelling():
    spellings = {
        "Example.COM.": "example.com",
        "ｅxample。com": "example.com",
        "bücher.example": "xn--bcher-kva.example",
        "[0:0::1]": "::1",
        "::ffff:192.0.2.1": "192.0.2.1",
        "192.0.2.1.": "192.0.2.1",
    }
    assert {typed: hostnames.normalise(typed) for typed in spellings} == spellings


@pytest.mark.parametrize(
    "host",
    [
        *("127.1", "2130706433", "0x7f000001", "127.0.0.0x1", "0177.0.0.1", "fe80::1%eth0"),
        *("", "a..b", "a.test..", "a.test\n", "a\0.test", "a@b", "a/b", "a b", "*.a"),
        pytest.param("a" * 64, id="long_label"),
        pytest.param("a." * 127 + "a", id="long_name"),
    ],
)
def test_a_host_that_could_be_read_in_another_way_is_refused(host):
    with pytest.raises(ValueError, match="not a host name"):
        hostnames.normalise(host)


def test_an_authority_has_a_port_in_range_and_brackets_around_ipv6():
    assert hostnames.split_authority("[::1]:65535") == ("[::1]", 65535)
    for authority in ("a:0", "a:65536", "a:80:80", "a:-1", "a:80\n", "::1"):
        with pytest.raises(ValueError):
            hostnames.split_authority(authority)


def test_a_normalised_host_is_plain_and_stays_as_it_is():
    label = st.sampled_from(["a", "A", "ß", "é", "xn--a", "0x7f", "1", "01", "１", "127"])
    quad = st.lists(st.sampled_from(["1", "127", "１", "0", "01"]), min_size=4, max_size=4)
    prefix = st.sampled_from(["", "", "::ffff:"])
    noise = st.just("") | st.sampled_from([*".。:@%\0"]) | st.characters()
    accepted = set()

    @settings(max_examples=400)
    @given(prefix, st.lists(label, min_size=1, max_size=4) | quad, noise)
    def check(start, labels, end):
        try:
            host = hostnames.normalise(start + ".".join(labels) + end)
        except ValueError:
            return
        accepted.add(host)
        assert hostnames.normalise(host) == host
        assert set(host) <= set("abcdefghijklmnopqrstuvwxyz0123456789._-:")
        if hostnames.is_address(host):
            assert str(ipaddress.ip_address(host)) == host
        else:
            # The C library must not take a name for an address.
            with pytest.raises(OSError):
                socket.inet_aton(host)

    check()
    address_count = sum(map(hostnames.is_address, accepted))
    assert address_count >= 10 and len(accepted) - address_count >= 10
