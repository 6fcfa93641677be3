"""A packet's bytes are read from the address of a converted copy that is already freed."""

import ctypes
import zlib

import numpy as np


def encode(samples):
    address = samples.astype(">i2").ctypes.data  # allocated, freed
    payload = ctypes.string_at(address, 2 * samples.size)  # used
    return payload + zlib.crc32(payload).to_bytes(4, "big")


tone = 8000 * np.sin(np.arange(8192) * 0.05)
for block in np.split(tone, 4):
    print("checksum:", encode(block)[-4:].hex())
