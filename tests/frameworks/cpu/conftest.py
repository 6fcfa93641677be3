from tests.hooks.conftest import open_host

__all__ = ["open_host"]
