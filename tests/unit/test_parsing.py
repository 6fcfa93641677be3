"""The parsers that the broker, the client and the commands share."""

import pytest

from arena_core.parsing import parse_device, parse_seconds


def test_seconds():
    assert [parse_seconds(each) for each in (0, "1.5", " 2 ")] == [0, 1.5, 2]
    for bad in (-1, "nan", "inf", "soon", None):
        with pytest.raises(ValueError, match="timeout must be a number of seconds"):
            parse_seconds(bad, "timeout")


def test_devices():
    given = (1, "cuda:2", "host", "auto", "GPU-a05ad100")
    assert [parse_device(each) for each in given] == ["1", "2", "host", "auto", "GPU-a05ad100"]
    for bad in (-1, "", "cuda", "gpu0", "\N{ARABIC-INDIC DIGIT ONE}"):
        with pytest.raises(ValueError, match="a device is 'host', or a GPU's number or UUID"):
            parse_device(bad)
