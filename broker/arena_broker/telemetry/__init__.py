"""What the broker counts, and the HTTP port that offers it to Prometheus."""
