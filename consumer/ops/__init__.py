"""What a supervisor and an operator see: metrics, probes, the status page and systemd's notices."""
