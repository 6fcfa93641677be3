"""The whole job reads a dataset into a list and prints its statistics."""

import io

import numpy as np

random = np.random.default_rng(0)


def decode(file):
    pixels = np.frombuffer(file.read(), np.uint8).reshape(64, 64, 3)
    return pixels.astype(np.float32) / 255


images = []
for _ in range(1000):
    images.append(decode(io.BytesIO(random.bytes(64 * 64 * 3))))

mean = np.mean([image.mean() for image in images])
assert abs(mean - 0.5) < 0.01
print(f"{len(images)} images, mean {mean:.4f}")
