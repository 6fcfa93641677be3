"""What the kernel says that a set of processes holds. The broker's own word plays no part."""

import contextlib
import os

from tests.support.processes import descriptors, mapped_segments, segment_files


def segments(broker, clients):
    """Return the size of each segment that the broker has open or a client maps, by inode."""
    found = {}
    for path in segment_files(broker) if broker else []:
        with contextlib.suppress(OSError):
            status = path.stat()
            # The number may have been given to another file since it was listed.
            if "arena-segment" in os.readlink(path) and path.stat().st_ino == status.st_ino:
                found[status.st_ino] = status.st_size
    for pid in clients:
        found |= mapped_segments(pid)
    return found


def held_during(broker, clients, action):
    """Return the bytes that were held throughout an action, and its result.

    One pass takes time, and could count a segment together with the one that replaced it. Those
    seen by two passes all existed between them.
    """
    first, result, second = segments(broker, clients), action(), segments(broker, clients)
    return sum(size for inode, size in first.items() if inode in second), result


def footprint(pid):
    return {
        "segment bytes": sum(segments(pid, [pid]).values()),
        "descriptors": len(descriptors(pid)),
        "threads": len(os.listdir(f"/proc/{pid}/task")),
    }
