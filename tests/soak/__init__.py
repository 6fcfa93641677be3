"""The seeded fault run. ``python -m tests.soak`` runs it in full."""
