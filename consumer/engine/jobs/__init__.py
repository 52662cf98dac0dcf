"""What an operator asks of one stream: diagnose, verify, reconcile, resume and drop."""
