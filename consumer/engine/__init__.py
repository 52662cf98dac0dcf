"""What the worker does with a stream. It knows no particular source or database."""
