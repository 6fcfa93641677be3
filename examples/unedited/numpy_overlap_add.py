"""Overlap-add sizes its output by hops, so `+=` of the last frame runs past the end."""

import numpy as np
from numpy.lib.stride_tricks import as_strided


def overlap_add(frames, hop):
    audio = np.zeros(len(frames) * hop, np.float32)  # allocated
    slots = as_strided(audio, frames.shape, (hop * audio.itemsize, audio.itemsize))
    for slot, frame in zip(slots, frames, strict=True):
        slot += frame  # used
    return audio


frames = np.random.default_rng(0).standard_normal((40, 32), np.float32)
frames *= np.hamming(32)
audio = overlap_add(frames, hop=24)
print(f"{len(audio)} samples, peak {np.abs(audio).max():.3f}")
