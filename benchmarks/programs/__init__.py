"""Programs that never import arena-broker. ``benchmarks.jobs`` runs each in several ways."""
