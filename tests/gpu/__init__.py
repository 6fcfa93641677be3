"""The CUDA layer, watched through the stand-in driver."""
