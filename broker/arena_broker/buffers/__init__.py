"""Named buffers, which one client publishes and others attach."""
