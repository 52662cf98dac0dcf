import contextlib
import json
import re
from html import unescape

import pytest

from consumer.delivery.waiting import Queue
from consumer.net.listener import Listener, Outgoing
from consumer.ops import markup, page
from consumer.ops.plot import outline
from consumer.ops.problems import problems_of
from consumer.ops.status import status, trouble_first
from consumer.reasons import explain
from consumer.store.streams import Progress, Report
from tests.deploy.monitoring import alert_rules
from tests.effects.support import Hook
from tests.ops.browser import browse
from tests.ops.support import commands, following, lose_history
from tests.support import eventually, free_port

HOSTILE = '</p><script>document.title="owned"</script><img src=x> "`rm -rf /`" `consumer drop a`'
NOW = 1_000_000


def stream(name, state="following", **report):
    return status(name, "qilbeedb", Report(state, **report), Progress())


def stopped_by(reason, state, name, seen):
    return stream(name, state, reason=reason, message=explain(name, reason, seen))


def halted(name, seen="The source lost history."):
    return stopped_by("history_incompatible", "halted", name, seen)


def rendered(*streams, queues=(), backlogs=None, started=NOW, **worker):
    streams, backlogs = trouble_first(streams), backlogs or {}
    problems = problems_of(streams, queues, backlogs, NOW, started)
    return page.render(page.View(streams, problems, backlogs, NOW, **worker))


def queue(seconds_old):
    return Queue("a", "indexer", messages=2, records=48_781, oldest_millis=(NOW - seconds_old) * 1000, failures=0)


def texts(html, name):
    return [unescape(re.sub("<[^>]*>", "", it)) for it in re.findall(f"<{name}\\b.*?</{name}>", html, re.DOTALL)]


SHOWN = {
    "ConsumerHalted": [(rendered(halted("a")), "halted", "lost history")],
    "ConsumerBlocked": [(rendered(stopped_by("unauthorized", "blocked", "a", "A 401.")), "blocked", "A 401.")],
    "ConsumerWorkerNotStarted": [(rendered(destination_error="Refused."), "Cannot reach the destination", "Refused.")],
    "ConsumerNotVerified": [
        (rendered(stream("a", "retrying", message="A 503.")), "retrying", "A 503."),
        (rendered(stream("a", "standby", verified_millis=(NOW - 120) * 1000)), "not verified", "2 min"),
        (rendered(stream("a", "starting"), started=NOW - 180), "not verified", "3 min"),
    ],
    "ConsumerBacklogGrowing": [
        (rendered(stream("a", pending=50_913), backlogs={"a": (30_000, 40_000)}), "behind", "50,913 and rising"),
        (rendered(stream("a", pending=1001, lag_seconds=61)), "behind", "61 s"),
    ],
    "ConsumerOutboxStuck": [(rendered(stream("a"), queues=[queue(600)]), "not delivering to indexer", "48,781")],
}
NO_ANSWER = {"ConsumerWorkerDown", "ConsumerWorkerAbsent"}  # the script shows these, so a browser tests them


@pytest.mark.parametrize("alert", sorted({rule["alert"] for rule in alert_rules()} - NO_ANSWER))
def test_whatever_would_raise_an_alert_is_in_the_title_the_headline_and_a_card(alert):
    for html, condition, cause in SHOWN[alert]:
        [card] = texts(html, "section")
        assert all(condition in text for text in (texts(html, "title")[0], *texts(html, "h1"), card))
        assert cause in card
        assert '<h1 class="following"' not in html


def test_a_busy_stream_that_keeps_up_has_no_card():
    busy = stream("a", pending=5000, lag_seconds=1, verified_millis=NOW * 1000)
    html = rendered(busy, queues=[queue(1)], backlogs={"a": (0, 4000)}, started=0)
    assert (texts(html, "h1"), texts(html, "section")) == (["The stream is following"], [])


def test_a_long_first_load_has_no_card():
    assert texts(rendered(stream("a", "loading"), started=0), "section") == []


def test_a_halt_holds_deliveries_on_purpose_and_hides_no_other_stream_s_problem():
    html = rendered(halted("a"), stream("b", pending=2000, lag_seconds=99), queues=[queue(600)])
    assert texts(html, "h1") == ["1 of 2 streams is halted, with 1 more problem"]
    assert "indexer" not in html


def test_a_halt_shows_its_cause(world):
    following(world)
    eventually(lambda: "The stream is following" in world.get("/")[1])
    lose_history(world)
    html = eventually(lambda: (text := world.get("/")[1]) and "The stream is halted" in text and text)
    assert world.status()["message"].partition(" Next:")[0] in unescape(html)


def test_a_dead_webhook_shows_with_its_cause_on_the_page_and_in_both_statuses_until_it_is_back(world):
    with contextlib.closing(Hook(world)) as hook:
        hook.fail(502)
        following(world)
        html = eventually(lambda: (text := world.get("/")[1]) and "Records waiting: 20." in text and text)
        assert texts(html, "h1") == ["The stream is not delivering to indexer"]
        assert "502" in texts(html, "section")[0]
        [failing] = json.loads(world.get("/status")[1])["webhooks"]
        assert world.run("status", "--json").json()["webhooks"] == [failing]
        hook.recover()
        world.run("outbox", "retry")
        eventually(lambda: "The stream is following" in world.get("/")[1])


def test_of_500_streams_the_halted_come_first_and_share_one_card():
    html = rendered(*(stream(f"a{n}") for n in range(450)), *(halted(f"z{n}") for n in range(50)))
    assert "50 of 500 streams are halted" in html
    assert html.count("<section") == 1
    assert "consumer reconcile --all-halted" in commands(html)
    assert re.findall(r'data-words="\w+ (\w+)', html) == ["halted"] * 50 + ["following"] * 450


def test_halts_for_different_reasons_are_offered_the_bulk_repair_too():
    html = rendered(halted("a"), stopped_by("drift_found", "halted", "b", "It differs."))
    assert "consumer reconcile --all-halted" in commands(html)


def test_a_card_gives_each_cause_with_its_own_streams():
    causes = {"a": "A 503.", "b": "No route.", "c": "A 503.", "d": "Locked.", "e": "Timed out."}
    [card] = texts(rendered(*(stream(name, "retrying", message=it) for name, it in causes.items())), "section")
    assert all(line in card for line in ("a, c: A 503.", "b: No route.", "d: Locked.", "e: Timed out."))


def test_healthy_rows_keep_their_places_whatever_their_backlogs():
    html = rendered(stream("a", pending=1), stream("b", pending=9), stream("c", pending=5))
    assert re.findall(r'data-words="(\w+)', html) == ["a", "b", "c"]


def test_coverage_gaps_and_the_seven_day_limit_are_shown():
    html = rendered(status("inventory", "steamcall", Report("following"), Progress(gaps=2)))
    assert "2 coverage gaps" in html
    assert "seven days" in html


def test_a_message_is_never_offered_as_a_command():
    offered = commands(rendered(halted("a", HOSTILE), stream("b", "retrying", message=HOSTILE)))
    assert set(offered) == {"consumer diagnose a", "consumer reconcile a"}


def test_the_plot_is_broken_where_the_backlog_was_unknown():
    assert outline((0, 0, 10, None, 5), scale=10) == "M112 18h2L116 0h0M120 9h0"


VISITOR = """<iframe src="page" width="390" height="800"></iframe><pre></pre><script>
const frame = document.querySelector("iframe"), seen = {};
const until = async (condition) => { while (!condition()) await new Promise((go) => setTimeout(go, 100)); };
frame.onload = async () => {
  const page = frame.contentDocument, find = (selector) => page.querySelector(selector);
  frame.contentWindow.focus();
  page.getSelection().selectAllChildren(find("tbody th"));
  await until(() => page.title.includes("halted"));
  seen.state = find("tbody .badge").textContent;
  seen.selected = page.getSelection().toString();
  seen.injected = find("img, #problems script") !== null;
  seen.backlog_in_view = find("tbody td:nth-child(3)").getBoundingClientRect().right <= find(".sheet").clientWidth + 10;
  seen.page_fits = page.documentElement.scrollWidth <= 390;

  const command = find(".command");
  page.execCommand = () => (seen.copied = page.getSelection().toString());
  command.focus();
  page.activeElement.dispatchEvent(new KeyboardEvent("keydown", { key: "Enter", bubbles: true }));
  seen.in_tab_order = command.tabIndex === 0;

  seen.hidden_at_first = find("#none").hidden;
  find("input").value = "nothing";
  find("input").dispatchEvent(new Event("input"));
  seen.no_match = find("#none").checkVisibility();

  await until(() => !find("#silence").hidden);
  seen.title = page.title;
  document.querySelector("pre").textContent = JSON.stringify(seen);
};
</script>"""


def test_on_a_phone_it_shows_a_halt_through_a_selection_takes_the_keyboard_and_says_when_the_worker_is_gone():
    name, asked, port = "search-cache-europe-west", set(), free_port()
    other = stream("second", pending=50_913)
    pages = [rendered(stream(name), other), rendered(halted(name, HOSTILE), other)]

    def answer(request):
        asked.add(request.path)
        if request.path == "/":
            return Outgoing(200, VISITOR.encode(), "text/html")
        if request.path != "/page" or not pages:
            return Outgoing(502)
        return Outgoing(200, pages.pop(0).encode(), "text/html; charset=utf-8", markup.HEADERS)

    with contextlib.closing(Listener(f"127.0.0.1:{port}", answer, what="the page")) as listener:
        listener.start()
        [seen] = texts(browse(port, "--dump-dom", "--virtual-time-budget=8000"), "pre")
    assert json.loads(seen) == {
        "state": "halted",
        "selected": name,
        "injected": False,
        "backlog_in_view": True,
        "page_fits": True,
        "copied": f"consumer diagnose {name}",
        "in_tab_order": True,
        "hidden_at_first": True,
        "no_match": True,
        "title": "The worker is not answering \N{MIDDLE DOT} witness-consumer",
    }
    assert asked <= {"/", "/page", "/favicon.ico"}
