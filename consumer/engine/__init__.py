"""Follows one stream: diagnose, page, apply, commit. The engine knows no particular source or database."""
