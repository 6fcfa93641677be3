"""The daemon. Internal: it is run as ``arena-broker``, and used through its protocol."""
