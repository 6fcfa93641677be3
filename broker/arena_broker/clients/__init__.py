"""Open arenas, the links to their processes, and survivors of an earlier broker."""
