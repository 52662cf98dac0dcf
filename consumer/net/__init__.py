"""Outgoing HTTP and its connection pools, and the server behind our own ports."""
