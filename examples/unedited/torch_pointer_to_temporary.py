"""A C routine copies from the `data_ptr` of a contiguous copy that is already freed."""

import ctypes

import torch

torch.manual_seed(0)


def to_channels_last(image):
    channels, height, width = image.shape
    result = torch.zeros(height, width, channels)
    source = image.permute(1, 2, 0).contiguous().data_ptr()  # allocated, freed
    ctypes.memmove(result.data_ptr(), source, result.nbytes)  # used
    return result


pixels = to_channels_last(torch.rand(3, 32, 32))
colour = pixels.mean(dim=(0, 1))  # noticed
print("mean colour:", [round(value, 4) for value in colour.tolist()])
