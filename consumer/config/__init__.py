"""The config: `settings` says what it holds, and `loading` reads it and explains its mistakes."""

from consumer.config.loading import load
from consumer.config.settings import (
    Config,
    QilbeeStream,
    Remote,
    Scope,
    SteamCallStream,
    StreamSettings,
    WebhookSettings,
)

__all__ = [
    "Config",
    "QilbeeStream",
    "Remote",
    "Scope",
    "SteamCallStream",
    "StreamSettings",
    "WebhookSettings",
    "load",
]
