import pytest

from sandbox.policy import addresses


@pytest.mark.parametrize(
    ("expected", "examples"),
    [
        ("local", "127.0.0.2 ::1 0.0.0.0 0.1.2.3 :: 169.254.169.254 fe80::1 224.0.0.1 ff02::1"),
        ("local", "fd00:ec2::254 fd00:ec2::23 fd20:ce::254 100.100.100.200 168.63.129.16 192.0.0.192"),
        ("local", "64:ff9b::7f00:1 64:ff9b:1::7f00:1 ::ffff:0:7f00:1 ::7f00:1 2002:7f00:1::"),
        ("local", "::ffff:127.0.0.1 ::ffff:168.63.129.16"),
        ("private", "10.1.2.3 172.16.0.1 192.168.0.1 100.64.0.1 fd12::1 fec0::1 2002:a00:1:: 64:ff9b::a00:1"),
        ("public", "8.8.8.8 2606:4700::1 64:ff9b::808:808 2002:808:808::"),
    ],
    ids=["local", "metadata", "embedded", "mapped", "private", "public"],
)
def test_an_address_is_classified_however_it_is_embedded(expected, examples):
    assert {addresses.classify(address) for address in examples.split()} == {expected}
