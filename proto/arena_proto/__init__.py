"""The broker's protocol: generated stubs, and the addresses and limits that both ends share.

PYTEST_DONT_REWRITE, since `arena-broker run` may import this package before pytest does.
"""
