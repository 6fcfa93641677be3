"""Named buffers: sets of arrays that the broker keeps, for any process to map."""
