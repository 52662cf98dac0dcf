"""Shows the worker to operators and supervisors: its status, metrics, probes, page and notices to systemd."""
