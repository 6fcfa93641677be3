"""A wrapper exports `__array_interface__` but does not keep the array that it describes."""

import numpy as np


class GreyImage:
    def __init__(self, rgb):
        pixels = rgb @ np.array([0.299, 0.587, 0.114])  # allocated
        self.__array_interface__ = pixels.__array_interface__


photo = np.random.default_rng(0).random((60, 80, 3))
image = GreyImage(photo)  # freed
grey = np.asarray(image)
column_brightness = grey.mean(axis=0)  # used
print(f"brightest column: {column_brightness.max():.4f}")
