"""Reads and writes the files of other tools: PyTorch, RMM and Perfetto."""
