"""Every released name, argument, flag, RPC, field and metric is still there."""

from pathlib import Path

from tests.contract import surface


def test_nothing_that_was_released_has_gone_or_changed():
    released = Path(__file__).with_name("released_surface.txt").read_text().splitlines()
    assert len(released) > 500
    present = {line for part in surface.PARTS for line in part()}
    assert [line for line in released if line not in present] == []
