"""The array is sized with the padding, which is sliced off afterwards."""

import ctypes

import numpy as np

HEIGHT, WIDTH = 30, 50
PITCH = (WIDTH + 3) // 4 * 4


def grab(driver_buffer):
    frame = np.empty((HEIGHT, PITCH), np.uint8)
    ctypes.memmove(frame.ctypes.data, driver_buffer, HEIGHT * PITCH)
    return frame[:, :WIDTH]


driver_buffer = bytes(range(PITCH)) * HEIGHT
frame = grab(driver_buffer)
print(f"mean brightness: {frame.mean():.2f}")
