"""SteamCall's error answers."""

from ..reply import Refusal

STATUSES = {
    "invalid_request": 400,
    "invalid_cursor": 400,
    "unauthenticated": 401,
    "forbidden": 403,
    "not_found": 404,
    "project_state_conflict": 409,
    "event_recovery_required": 410,
    "rate_limited": 429,
    "unavailable": 503,
}


def refusal(code: str, message: str, **details: str) -> Refusal:
    return Refusal(STATUSES[code], code, message, **details)


def recovery_required(reason: str) -> Refusal:
    return refusal("event_recovery_required", "Events cannot continue from this cursor.", reason=reason)
