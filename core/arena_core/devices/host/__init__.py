"""The host as a device: memfd segments, and streams that run on worker threads."""
