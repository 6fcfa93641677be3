"""Names the source line of a recorded call site."""

import linecache


def tag(place):
    """Return the comment that ends a place's innermost line, or else the whole line."""
    assert place, "the place is unknown"
    return linecache.getline(place[0].file, place[0].line).rpartition("  # ")[2].strip()
