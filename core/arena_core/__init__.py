"""The arena, its errors and its devices. Internal: programs import ``arena_client``.

PYTEST_DONT_REWRITE, since `arena-broker run` may import this package before pytest does.
"""
