"""Rpc mode: stand-ins for a heap and an engine that run in the broker."""
