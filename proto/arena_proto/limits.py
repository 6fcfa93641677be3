"""The limits on requests. A broker refuses one that exceeds them before doing any work."""

MESSAGE_BYTES = 4 << 20
CHUNK_BYTES = 1 << 20  # of each message in a read
BATCH = 65_536  # entries in one request's list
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


def check_name(name: str, what: str) -> str:
    """Return a name that is fit to be stored and shown."""
    if not isinstance(name, str):
        raise TypeError(f"{what} must be text, not {type(name).__name__}")
    if not name.isprintable():
        raise ValueError(f"{what} must be printable text, got {name[:40]!r}")
    if len(name.encode()) > NAME_BYTES:
        raise ValueError(f"{what} is longer than the limit of {NAME_BYTES} bytes")
    return name
