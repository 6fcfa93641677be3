"""Arenas in rpc mode, whose engine runs inside the broker."""
