"""Signs and delivers what the outbox holds."""
