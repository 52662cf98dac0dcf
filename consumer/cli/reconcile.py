import contextlib
import re
import shlex
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import click

from consumer.app import load
from consumer.base.files import Key
from consumer.base.selection import is_glob
from consumer.cli import jobs, put_back
from consumer.cli.findings import counts, differences, kept_notes, next_after, print_causes, print_samples, unseen_note
from consumer.cli.jobs import open_destination, selected
from consumer.cli.terminal import command, config_option, json_option, key_options, print_json, say, show_text_option
from consumer.config import Config
from consumer.config.values import identifier
from consumer.engine.stream import Stream
from consumer.engine.verify import KINDS
from consumer.errors import Misconfigured
from consumer.losses import Kind
from consumer.recovery import reconcile as engine
from consumer.recovery.put_back import Choice
from consumer.sources.qilbeedb.source import Qilbee
from consumer.store import Access, streams

EVIDENCE_BYTES_MAX = 2048
OWN_EVIDENCE = "with your ticket or a note in place of REF"
QUOTABLE = re.compile(r"[\w .:=/,@+-]+")  # Only such text is copied into a command that we suggest.


class Request(NamedTuple):
    """The options that the operator gave, so that a suggested command can repeat them."""

    selection: str  # The arguments that chose the streams.
    evidence: str | None
    applying: bool
    allow_revived: bool
    putting_back: bool
    key: Key | None
    key_option: str
    choice: Choice

    def command(self, *, putting_back: bool, allow_revived: bool) -> str:
        """Returns the command that applies this request, with or without these two options."""
        evidence = shlex.quote(self.evidence) if self.evidence and QUOTABLE.fullmatch(self.evidence) else "REF"
        more = ["--put-back", self.key_option, *put_back.options_of(self.choice)] if putting_back else []
        more += ["--allow-revived"] if allow_revived else []
        return " ".join([f"`consumer reconcile {self.selection} --apply --evidence {evidence}", *more]) + "`"

    def revived_advice(self) -> str:
        """Returns the advice for revived records, with both choices as whole commands."""
        allow = self.command(putting_back=self.putting_back, allow_revived=True)
        end = self._replace(choice=Choice()).command(putting_back=True, allow_revived=False)
        return (
            f"to delete, reject or expire them again, and write back all that was lost, run {end}; "
            f"or, if they may be served again, run {allow}"
        )

    def next_step(self, revived: int) -> str:
        """Returns the advice at the end of a plan."""
        own = "" if self.evidence else f", {OWN_EVIDENCE}"
        if revived and not (self.allow_revived or (self.putting_back and self.choice == Choice())):
            return f"choose what happens to the revived records{own}: {self.revived_advice()}"
        return f"to apply it{own}, run {self.command(putting_back=self.putting_back, allow_revived=self.allow_revived)}"


@click.command()
@click.argument("name", metavar="[STREAM]", required=False)
@config_option
@click.option(
    "--all-halted", is_flag=True, help="Select every halted stream, or the halted streams that a glob matches."
)
@click.option("--apply", "applying", is_flag=True, help="Repair the mirror. Without this, only the plan is printed.")
@click.option(
    "--evidence",
    metavar="REF",
    help="A ticket or a note that says why. --apply needs it. It is kept in the history and the server's receipt.",
)
@click.option("--put-back", "putting_back", is_flag=True, help="Also write what was lost back to the source.")
@key_options
@put_back.before_option
@put_back.only_option
@click.option(
    "--allow-revived",
    is_flag=True,
    help="Serve the deleted, rejected or expired records that the restore brought back.",
)
@json_option
@show_text_option
def reconcile(
    name: str | None,
    path: Path,
    all_halted: bool,
    applying: bool,
    evidence: str | None,
    putting_back: bool,
    key_file: Path | None,
    key_env: str | None,
    before: int | None,
    only: tuple[Kind, ...],
    allow_revived: bool,
    as_json: bool,
) -> None:
    """Make a mirror equal to its source, and keep each row that the source has lost.

    STREAM is a name or a glob. If the restore has revived a deleted, rejected or expired record, --apply needs
    --put-back or --allow-revived. This is safe beside a running worker. If it is interrupted, the same command finishes
    the job.

    A glob also reconciles the streams that are not halted, unless you add --all-halted. Repeated with the same
    evidence, --apply verifies the mirror, and changes nothing if the mirror is right.

    \b
    Example: consumer reconcile search-cache --apply --evidence INC-1234 --put-back --key-file writer.key
    """
    pattern = "*" if name is None and all_halted else name
    if pattern is None or (all_halted and not is_glob(pattern)):
        raise Misconfigured("Name one stream or a glob, or give --all-halted.")
    if (key_file or key_env or only or before is not None) and not putting_back:
        raise Misconfigured("--key-file, --key-env, --only and --before go with --put-back. Add it, or leave them out.")
    evidence = checked_evidence(evidence) if applying else evidence
    key = put_back.writers_key("--put-back", key_file, key_env) if applying and putting_back else None
    shown_file = shlex.quote(str(key_file)) if key_file and QUOTABLE.fullmatch(str(key_file)) else "writer.key"
    key_option = f"--key-env {key_env}" if key_env and not key_file else f"--key-file {shown_file}"
    selection = " ".join([*([shlex.quote(name)] if name else []), *["--all-halted"] * all_halted])
    request = Request(selection, evidence, applying, allow_revived, putting_back, key, key_option, Choice(only, before))
    config, label = load(path), "Reconciling" if applying else "Comparing"
    job = partial(plan_or_apply, config, request)
    access: Access = "write" if applying else "read"
    chosen: str | list[str] = pattern
    if all_halted and not (chosen := unfinished(config, name, request)):
        return print_json({"streams": []}) if as_json else say("No stream is halted.")
    report(pattern, jobs.on_each(config, chosen, job, label, access=access), request, as_json)


def checked_evidence(evidence: str | None) -> str:
    if evidence is None:
        raise Misconfigured("--apply needs --evidence REF: a ticket or a note that says why.")
    if evidence.strip() == "REF":
        raise Misconfigured("REF is a placeholder. Give --evidence your ticket or a note that says why.")
    try:
        return identifier(EVIDENCE_BYTES_MAX)(evidence)
    except ValueError as error:
        raise Misconfigured(f"--evidence {error}. Give a short reference, such as a ticket's number.") from None


def unfinished(config: Config, pattern: str | None, request: Request) -> list[str]:
    """Returns the halted streams. With --put-back, it adds those that the same command reconciled before a kill."""
    names = selected(config.streams, pattern) if pattern else config.streams
    with open_destination(config, "*", "read") as database, database.read() as sql:
        rows = [row for name, row in sorted(streams.every(sql, 0).items()) if name in names]
        return [
            row.name
            for row in rows
            if row.halted or (request.key and streams.last_reconcile(sql, row.id).get("evidence") == request.evidence)
        ]


async def plan_or_apply(config: Config, request: Request, stream: Stream) -> dict[str, Any]:
    """Returns a stream's plan or, with --apply, reconciles it and then puts back what was lost, if asked."""
    head = {"stream": stream.name, "applied": request.applying}
    if not (request.applying and request.evidence):
        return head | await engine.plan(stream)
    can_write = request.key and (isinstance(stream.source, Qilbee) or request.selection == stream.name)
    job = put_back.put_back_for(config, request.choice, request.key, stream) if can_write else None
    async with job.permission() if job else contextlib.nullcontext():
        try:
            result = await engine.reconcile(stream, engine.Recovery(request.evidence, request.allow_revived, job))
        except engine.Revived as revived:
            revived.advice = request.revived_advice()
            raise
        return head | result | ({"put_back": head | await job.apply()} if job else {})


def report(pattern: str, outcome: jobs.Outcome, request: Request, as_json: bool) -> NoReturn:
    causes, totals, done = outcome.merged("causes"), outcome.totals(KINDS), outcome.done
    revived = sum(it.get("revived", 0) for it in done.values())
    put_backs = outcome._replace(done={name: it["put_back"] for name, it in done.items() if "put_back" in it})
    losses_known = any(causes.values()) or not outcome.failed  # A stream that failed may have lost something.
    if request.applying:
        notes = [f"Reconciled {jobs.counted(outcome)}: {counts(totals)}."]
        notes += ["A running worker carries on by itself."] if done else []
        notes += kept_notes(causes, "It kept", 0 if request.putting_back else revived) if losses_known else []
        notes += put_back.summary_of(put_backs, "Put back into") if put_backs.done else []
        step = f"to prove the result, run {command('verify', pattern)}"
        step = step if put_backs.done else next_after(causes, pattern) or step
    else:
        notes = [f"Plan for {jobs.counted(outcome)}: {differences(totals)}. Nothing has changed."]
        notes += kept_notes(causes, "It would keep", revived) if losses_known else []
        notes += plan_notes(causes, request, *done.values())
        step = request.next_step(revived)
    columns = {
        **jobs.fields(*KINDS),
        "kept": lambda it: sum(it.get("causes", {}).values()),
        "revived": lambda it: it.get("revived", 0),
    }
    code = put_back.report_failures(put_backs)
    show = partial(print_outcome if request.applying else print_plan, request=request)
    jobs.report(
        pattern, outcome, columns, " ".join(notes), step if done else None, as_json=as_json, code=code, show=show
    )


def plan_notes(causes: dict[str, int], request: Request, *plans: dict[str, Any]) -> list[str]:
    """Returns the warnings about what a put-back cannot restore, if the plan is likely to lead to one."""
    leads_to_put_back = request.putting_back or any(plan["revived"] for plan in plans)
    return [*put_back.CAUTIONS, *unseen_note(*plans)] if any(causes.values()) and leads_to_put_back else []


def print_plan(plan: dict[str, Any], request: Request) -> None:
    say(f"Plan for {plan['stream']}: {differences(plan)}.")
    print_samples(plan)
    print_causes(plan["causes"], "It would keep", revived=plan["revived"])
    for note in plan_notes(plan["causes"], request, plan):
        say(note)
    say(f"Nothing has changed. Next: {request.next_step(plan['revived'])}.")


def print_outcome(done: dict[str, Any], request: Request) -> None:
    name = done["stream"]
    if done["already_done"]:
        say(f"{name} was already reconciled with this evidence, and still matches the server.")
    say(f"Reconciled {name} into epoch {done['epoch']}: {counts(done)}.", colour="green")
    say(f"A running worker carries on by itself. To prove the result: `consumer verify {name}`")
    if "put_back" in done:
        print_causes(done.get("causes", {}), "It kept")
        put_back.print_result(done["put_back"], request.choice)
    else:
        print_causes(done.get("causes", {}), "It kept", name, revived=done.get("revived", 0))
