"""Shows the worker to operators and supervisors: its status, metrics, probes and page."""
