"""The process: its device, its sockets, and how it starts and stops."""
