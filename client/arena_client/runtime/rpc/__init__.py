"""Rpc mode: the heap and the engine run in the broker, and these classes call them."""
