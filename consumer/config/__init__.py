"""The config: `settings` says what it holds, and `loading` reads it and explains its mistakes."""

from consumer.config.loading import load
from consumer.config.settings import BaseGroup, BaseStream, Config, Remote, SinkSettings, WebhookSettings

__all__ = ["BaseGroup", "BaseStream", "Config", "Remote", "SinkSettings", "WebhookSettings", "load"]
