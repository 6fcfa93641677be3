"""A variable keeps the converted copy alive until its bytes are read."""

import ctypes
import zlib

import numpy as np


def encode(samples):
    big_endian = samples.astype(">i2")
    address = big_endian.ctypes.data
    payload = ctypes.string_at(address, 2 * samples.size)
    return payload + zlib.crc32(payload).to_bytes(4, "big")


tone = 8000 * np.sin(np.arange(8192) * 0.05)
for block in np.split(tone, 4):
    print("checksum:", encode(block)[-4:].hex())
