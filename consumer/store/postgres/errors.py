"""Says what a PostgreSQL failure means for the worker, and never repeats the password."""

from collections.abc import Mapping
from typing import Any

import psycopg
from psycopg import errors
from psycopg.conninfo import conninfo_to_dict

from consumer.errors import ConsumerError, Misconfigured, Retryable
from consumer.store.database import UNFORESEEN

# A failure to connect carries no error code, so only its words tell a refusal from an outage.
REFUSALS = (
    *("password", "authentication failed", "pg_hba.conf", "not permitted", "permission denied"),
    *("does not exist", "invalid", "certificate", "does not support SSL"),
)
READ_ONLY = "It is a read-only replica. Point the destination at the primary."


def parsed(url: str) -> dict[str, Any]:
    """The driver's own complaints about a URL would quote parts of it."""
    malformed = Misconfigured(
        "The PostgreSQL URL is malformed. Write it as postgresql://USER:PASSWORD@HOST:PORT/DATABASE, "
        "and percent-encode any punctuation in the password. Or write host=HOST dbname=DATABASE user=USER."
    )
    try:
        parameters = conninfo_to_dict(url)
    except (psycopg.Error, UnicodeError):
        raise malformed from None
    host, port, name = (str(parameters.get(part, "")) for part in ("host", "port", "dbname"))
    if "@" in host + name or port.strip("0123456789,"):
        raise malformed
    return parameters


def label_of(parameters: Mapping[str, Any]) -> str:
    return f"PostgreSQL at {parameters.get('host', 'its local socket')}"


def lost_race_to_create(error: psycopg.Error) -> bool:
    """`CREATE ... IF NOT EXISTS` fails so if another transaction, such as another stream's handler, got there first."""
    return isinstance(error, errors.UniqueViolation) and error.diag.schema_name == "pg_catalog"


def problem_of(error: psycopg.Error, parameters: Mapping[str, Any], *, opened: bool) -> ConsumerError:
    """Once the mirror has been `opened` the set-up was right, so a refusal may be a failover or a restore."""
    text = error.diag.message_primary or str(error)
    if (error.sqlstate or "").startswith(("22", "P0")):  # a bad value, or a trigger's own error: either may quote a row
        text = f"{type(error).__name__} ({error.sqlstate}); the server's log has its text"
    refusal = next((line for line in text.splitlines() if any(word in line for word in REFUSALS)), None)
    cause = " ".join((refusal or text.partition("\n")[0]).split()).rstrip(".")
    if password := parameters.get("password"):
        cause = cause.replace(password, "***")
    said, refused = f"{label_of(parameters)}: {cause}.", Retryable if opened else Misconfigured
    if isinstance(error, errors.ReadOnlySqlTransaction):
        return refused(f"{said} {READ_ONLY}")
    if isinstance(error, errors.LockNotAvailable):
        return Retryable(f"{said} Another session holds a lock on the mirror. Look for it in pg_stat_activity.")
    if lost_race_to_create(error):
        return Retryable(f"{label_of(parameters)}: another transaction created the same table or index first.")
    if isinstance(error, errors.InsufficientPrivilege):
        return Misconfigured(f"{said} Give this user a schema that it owns, and name it in destination.schema.")
    if isinstance(error, errors.DependentObjectsStillExist):
        detail = (error.diag.message_detail or "").partition("\n")[0]
        return Misconfigured(f"{said} {detail}. Nothing has changed. Have that read a public view, and start again.")
    if isinstance(error, errors.UndefinedTable) and opened:
        return Retryable(f"{said} The mirror's tables are gone. Unless a restore is under way, restart the worker.")
    if isinstance(error, errors.DuplicateTable | errors.DuplicateFunction | errors.UndefinedTable):
        return Misconfigured(f"{said} Name a schema that the mirror alone uses, and that this user owns.")
    if error.sqlstate is None and (refusal or not (opened or isinstance(error, psycopg.OperationalError))):
        return refused(f"{said} Check the user, the password, the database and the options in the destination's URL.")
    if isinstance(error, psycopg.OperationalError | psycopg.InternalError):
        return Retryable(said)
    return ConsumerError(f"{said} {UNFORESEEN}")
