"""Passes the mirror's changes on: to a user's handler inside each transaction, and to webhooks and sinks afterwards."""
