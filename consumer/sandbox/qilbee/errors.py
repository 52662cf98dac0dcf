"""QilbeeDB's error answers. A message is fixed for its cause and names no field."""

from ..reply import Refusal

ERRORS = {
    "invalid_request": (400, "a value is out of range"),
    "unsupported_contract_version": (400, "this contract version is not supported"),
    "unauthorized": (401, "a valid key is required"),
    "forbidden": (403, "the key does not allow this"),
    "not_found": (404, "there is no such route"),
    "record_not_found": (404, "there is no such record"),
    "review_not_found": (404, "there is no such record to review"),
    "checkpoint_not_found": (404, "there is no such checkpoint"),
    "recovery_not_found": (404, "there is no such recovery"),
    "method_not_allowed": (405, "the route does not take this method"),
    "revision_conflict": (409, "the expected revision is not the current one"),
    "idempotency_conflict": (409, "the command conflicts with an earlier one"),
    "journal_history_conflict": (409, "the cursor is not in this history"),
    "checkpoint_regression": (409, "a commit cannot move backwards"),
    "internal_error": (500, "the request failed"),
    "storage_inconsistency": (500, "stored data is inconsistent"),
    "retrieval_busy": (503, "no read slot is free"),
}


def refusal(code: str) -> Refusal:
    status, message = ERRORS[code]
    return Refusal(status, code, message)


def require(condition: object, code: str = "invalid_request") -> None:
    if not condition:
        raise refusal(code)


def wrong_shape() -> Refusal:
    return Refusal(400, "invalid_request", "the request is not of the expected shape")


def too_large() -> Refusal:
    return Refusal(413, "invalid_request", "the request body is too large")
