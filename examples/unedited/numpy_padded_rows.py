"""A frame with padded rows is copied through ctypes into an array sized without the padding."""

import ctypes

import numpy as np

HEIGHT, WIDTH = 30, 50
PITCH = (WIDTH + 3) // 4 * 4


def grab(driver_buffer):
    frame = np.empty((HEIGHT, WIDTH), np.uint8)  # allocated
    ctypes.memmove(frame.ctypes.data, driver_buffer, HEIGHT * PITCH)  # used
    return frame[:, :WIDTH]


driver_buffer = bytes(range(PITCH)) * HEIGHT
frame = grab(driver_buffer)
print(f"mean brightness: {frame.mean():.2f}")
