"""The hand-made encoding of a read's chunks is protobuf's own."""

import numpy as np
import pytest

from arena_proto import arena_pb2 as pb
from arena_proto import chunks


@pytest.mark.parametrize("nbytes", [1, 127, 128, 16_383, 16_384, 1 << 20, 1 << 21])
def test_a_chunk_is_what_protobuf_would_send(nbytes):
    data = np.random.default_rng(0).integers(256, size=nbytes, dtype=np.uint8)
    packet = chunks.encode(data.ctypes.data, nbytes)
    assert packet == pb.ReadResponse(data=data.tobytes()).SerializeToString()
    same, start = chunks.decode(packet)
    assert same is packet
    assert packet[start:] == data.tobytes()


@pytest.mark.parametrize(("packet", "data"), [(b"", b""), (b"\x0a\x02ab\x10\x01", b"ab")])
def test_any_other_valid_message_is_decoded_too(packet, data):
    held, start = chunks.decode(packet)
    assert held[start:] == data
