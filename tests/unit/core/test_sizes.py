import numpy as np
import pytest

from arena_core.sizes import format_size, parse_size


@pytest.mark.parametrize(
    ("given", "nbytes"),
    [
        (0, 0),
        (np.uint16(7), 7),
        ("4096", 4096),
        (" 12 B ", 12),
        ("512MiB", 512 << 20),
        ("16Gi", 16 << 30),
        ("2 gb", 2_000_000_000),
        ("1.5kib", 1536),
        ("0.1 GB", 100_000_000),
        ("64TiB", 1 << 46),
    ],
)
def test_sizes(given, nbytes):
    assert parse_size(given) == nbytes


@pytest.mark.parametrize(
    "given",
    ["", "GiB", "-1", "1e3", "1,000", "1.5", "1 iB", "2 PiB", "65TiB", "\u0663", -1, 1 << 47],
)
def test_malformed_sizes_are_named(given):
    with pytest.raises(ValueError, match="the quota"):
        parse_size(given, "the quota")


@pytest.mark.parametrize("given", [1.0, True, None, b"1"])
def test_other_types_are_refused(given):
    with pytest.raises(TypeError, match=type(given).__name__):
        parse_size(given)


@pytest.mark.parametrize(
    ("nbytes", "text"),
    [
        (0, "0 B"),
        (1023, "1023 B"),
        (1536, "1.5 KiB"),
        (1023 << 20, "1023 MiB"),
        (1 << 46, "64 TiB"),
    ],
)
def test_a_formatted_size_reads_back(nbytes, text):
    assert format_size(nbytes) == text
    assert parse_size(text) == nbytes
