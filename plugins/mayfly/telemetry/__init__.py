"""What a rank's GPUs and node did over time. The sidecar writes it, so only the standard library is used here."""
