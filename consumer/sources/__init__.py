"""The feeds that can be followed. Each folder fulfils `consumer.ports.Source`, and knows no database."""

import msgspec

UNDECODABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
