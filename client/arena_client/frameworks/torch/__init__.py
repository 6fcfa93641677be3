"""The PyTorch hooks: ``cpu`` for host arenas, and ``cuda`` with the modules that it uses."""
