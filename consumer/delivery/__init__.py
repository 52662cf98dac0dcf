"""What hangs off the mirror: a user's handler, and the cursors that send its log to webhooks and sinks."""
