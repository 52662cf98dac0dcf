"""The running worker: its process, its set of streams, and building both from a config."""
