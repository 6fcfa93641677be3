"""Print the folder to put on ``LD_LIBRARY_PATH``."""

from . import build

print(build())
