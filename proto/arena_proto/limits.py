"""The limits on requests. A broker refuses one that exceeds them before doing any work."""

import re

MESSAGE_BYTES = 4 << 20
CHUNK_BYTES = 1 << 20  # of each message in a read
BATCH = 65_536  # entries in one request's list
# A paged reply holds no more than these, which leaves it under MESSAGE_BYTES.
PAGE_DEAD = 1 << 18  # ids of reclaimed blocks
PAGE_CORRUPTIONS = 512
PAGE_BLOCK_BYTES = 3 << 20  # of Inspect's list
NAME_BYTES = 255  # of an arena, scope, buffer or array, in UTF-8
PATTERN_BYTES = 64
SCOPE_DEPTH = 256
OPEN_SCOPES = 4096
BLOCKS = 1 << 20  # of one rpc arena
CAPTURES = 1024  # of one rpc arena, not yet released
SEGMENTS = 8192  # held by one client
GRANTS_IN_FLIGHT = 64  # requests for memory that one client has waiting
QUEUED_CALLS = 256  # waiting for their turn in one rpc arena
BUFFERS = 1024
ARRAYS = 16_384  # in one named buffer
DIMENSIONS = 64  # of an array in a named buffer
WATCHES = 64  # waits for a version that one client has at once
PACKET_BYTES = 4096  # on the link

# Control characters, line breaks, marks that reorder the text after them, and surrogates.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def check_name(name: str, what: str) -> str:
    """Return a name that is fit to be stored and shown."""
    if not isinstance(name, str):
        raise TypeError(f"{what} must be text, not {type(name).__name__}")
    if _UNPRINTABLE.search(name):
        raise ValueError(f"{what} must be printable text, got {name[:40]!r}")
    if len(name.encode()) > NAME_BYTES:
        raise ValueError(f"{what} is longer than the limit of {NAME_BYTES} bytes")
    return name
