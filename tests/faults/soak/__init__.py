"""The seeded fault run. ``python -m tests.faults.soak`` runs it in full."""
