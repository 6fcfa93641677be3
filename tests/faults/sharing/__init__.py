"""Many jobs on one broker: budget, named buffers, and the death of either side."""
