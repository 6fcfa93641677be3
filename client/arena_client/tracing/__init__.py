"""Allocation traces: recording them, and reading them back. docs/traces.md has the formats."""
