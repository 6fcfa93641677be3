"""The output has room for the whole last frame."""

import numpy as np
from numpy.lib.stride_tricks import as_strided


def overlap_add(frames, hop):
    audio = np.zeros((len(frames) - 1) * hop + frames.shape[1], np.float32)
    slots = as_strided(audio, frames.shape, (hop * audio.itemsize, audio.itemsize))
    for slot, frame in zip(slots, frames, strict=True):
        slot += frame
    return audio


frames = np.random.default_rng(0).standard_normal((40, 32), np.float32)
frames *= np.hamming(32)
audio = overlap_add(frames, hop=24)
print(f"{len(audio)} samples, peak {np.abs(audio).max():.3f}")
