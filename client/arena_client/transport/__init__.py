"""How a client reaches its broker: gRPC, and the link beside it."""
