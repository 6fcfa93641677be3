"""The ``arena-broker`` command."""
