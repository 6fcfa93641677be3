"""The native heap and the engine, with no broker."""
