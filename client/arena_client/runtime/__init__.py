"""An arena at work. Every feature takes a ``Runtime``; ``lease`` and ``rpc`` are its two kinds."""
