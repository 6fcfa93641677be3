"""A variable keeps the contiguous copy alive until the routine returns."""

import ctypes

import torch

torch.manual_seed(0)


def to_channels_last(image):
    channels, height, width = image.shape
    result = torch.zeros(height, width, channels)
    permuted = image.permute(1, 2, 0).contiguous()
    source = permuted.data_ptr()
    ctypes.memmove(result.data_ptr(), source, result.nbytes)
    return result


pixels = to_channels_last(torch.rand(3, 32, 32))
colour = pixels.mean(dim=(0, 1))
print("mean colour:", [round(value, 4) for value in colour.tolist()])
