"""The arena, its errors and its devices. Internal: programs import ``arena_client``."""
