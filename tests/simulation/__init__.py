"""Runs the shipped engine, sources and store against the stand-ins, from one seed on one thread."""
