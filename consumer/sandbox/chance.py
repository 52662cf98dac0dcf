"""Identifiers and secrets drawn from a seeded generator, so that a run can be replayed."""

from base64 import urlsafe_b64encode
from random import Random

UUID4_CLEAR = ~(0xF << 76 | 0x3 << 62)
UUID4_SET = 0x4 << 76 | 0x2 << 62


def new_uuid(random: Random) -> str:
    digits = "%032x" % (random.getrandbits(128) & UUID4_CLEAR | UUID4_SET)
    return f"{digits[:8]}-{digits[8:12]}-{digits[12:16]}-{digits[16:20]}-{digits[20:]}"


def new_hex(random: Random, digits: int = 32) -> str:
    return random.randbytes(digits // 2).hex()


def new_secret(random: Random) -> str:
    return base64url(random.randbytes(32))


def base64url(data: bytes) -> str:
    return urlsafe_b64encode(data).rstrip(b"=").decode()
