"""The ``arena-broker`` command.

PYTEST_DONT_REWRITE, since `arena-broker run` may import this package before pytest does.
"""
