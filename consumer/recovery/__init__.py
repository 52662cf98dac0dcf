"""What an operator does after a restore: reconcile the mirror, put lost writes back, and report on the incident."""
