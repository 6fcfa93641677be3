"""Tells a leak from a program that collects its data. ``rules`` has the evidence that counts."""
