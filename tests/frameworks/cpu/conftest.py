from tests.frameworks.numpy.conftest import open_host

__all__ = ["open_host"]
