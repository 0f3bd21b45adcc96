"""The TPU compiler is never loaded where it could reach a network."""

import pytest

from benchmarks.ahead_of_time import check_offline

HEADING = "Iface\tDestination\tGateway\n"
LOOPBACK = "0" * 32 + " 00 ffffffff 00200200 lo\n"


@pytest.mark.parametrize(
    ("ipv4", "ipv6"), [("eth0\t00000000\t0100000A\n", ""), ("", LOOPBACK.replace("lo", "eth0"))]
)
def test_a_route_of_either_kind_is_refused(tmp_path, ipv4, ipv6):
    (tmp_path / "route").write_text(HEADING + ipv4)
    (tmp_path / "ipv6_route").write_text(LOOPBACK + ipv6)
    with pytest.raises(RuntimeError, match=r"\['eth0'\].*unshare"):
        check_offline(tmp_path)

    (tmp_path / "route").write_text(HEADING)
    (tmp_path / "ipv6_route").write_text(LOOPBACK)
    check_offline(tmp_path)
