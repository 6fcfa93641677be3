"""The wrapper keeps the array for as long as it exports the address."""

import numpy as np


class GreyImage:
    def __init__(self, rgb):
        pixels = rgb @ np.array([0.299, 0.587, 0.114])
        self.pixels = pixels
        self.__array_interface__ = pixels.__array_interface__


photo = np.random.default_rng(0).random((60, 80, 3))
image = GreyImage(photo)
grey = np.asarray(image)
column_brightness = grey.mean(axis=0)
print(f"brightest column: {column_brightness.max():.4f}")
