"""The gRPC service. Its handlers are named as in arena.proto."""
