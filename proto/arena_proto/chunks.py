"""ReadResponse, encoded by hand: protobuf would copy each chunk twice more at each end."""

from __future__ import annotations

import ctypes

from arena_proto import arena_pb2 as pb


def _header(length: int) -> bytes:
    """Field 1's tag, and its length as a varint."""
    header = bytearray(b"\x0a")
    while length > 0x7F:
        header.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*header, length])


def encode(address: int, nbytes: int) -> bytes:
    """Make a packet of this host memory, with one copy."""
    return b"".join((_header(nbytes), memoryview((ctypes.c_char * nbytes).from_address(address))))


def decode(packet: bytes) -> tuple[bytes, int]:
    """Return bytes that end with the chunk's data, and the offset at which it starts."""
    for start in range(2, min(len(packet), 6) + 1):
        if packet[:start] == _header(len(packet) - start):
            return packet, start
    return pb.ReadResponse.FromString(packet).data, 0  # it has other fields too
