"""Runs the stand-ins as a process of their own, and steers that process from another."""

from .directory import SandboxError
from .lifecycle import running, serve
from .options import Options
from .remote import Remote

__all__ = ["Options", "Remote", "SandboxError", "running", "serve"]
