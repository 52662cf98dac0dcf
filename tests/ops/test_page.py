import contextlib
import json
import re
from html import unescape

import pytest

from consumer.delivery.waiting import Queue
from consumer.net.listener import Listener, Outgoing
from consumer.ops import page
from consumer.ops.overview import Facts, GroupStatus, Problem, overdue_erasure, overview_of
from consumer.ops.page import outline
from consumer.ops.status import status_of
from consumer.reasons import advice_for
from consumer.store.database import UnerasedText
from consumer.store.streams import Progress, Report
from tests.deploy.monitoring import alert_rules
from tests.effects.support import Hook
from tests.ops.browser import browse
from tests.ops.support import commands, following, lose_history
from tests.support import eventually, free_port

HOSTILE = '</p><script>document.title="owned"</script><img src=x> "`rm -rf /`" `consumer drop a`'
NOW = 1_000_000


def stream(name, state="following", kept=None, **report):
    report = {"verified_millis": NOW * 1000} | report
    return status_of(name, "qilbeedb", Report(state, **report), Progress(loaded=True), kept)


def stopped_by(reason, state, name, seen):
    return stream(name, state, reason=reason, seen=seen, advice=advice_for(name, reason))


def halted(name, seen="The source lost history."):
    return stopped_by("history_incompatible", "halted", name, seen)


def rendered(*streams, queues=(), groups=(), worker=()):
    return page.render(overview_of(streams, Facts({}, queues, groups, ()), NOW, worker), {})


def queue(seconds_old, name="a", state="ready", reason="Nothing is in the way."):
    return Queue(name, "indexer", "webhook", state, reason, None, 2, 48_781, (NOW - seconds_old) * 1000)


def texts(html, name):
    return [unescape(re.sub("<[^>]*>", "", it)) for it in re.findall(f"<{name}\\b.*?</{name}>", html, re.DOTALL)]


UNREACHABLE = Problem("worker", "Cannot reach the destination", "Refused.", None, "worker-down")
SHOWN = {
    "ConsumerHalted": [(rendered(halted("a")), "halted", "lost history")],
    "ConsumerBlocked": [(rendered(stopped_by("unauthorized", "blocked", "a", "A 401.")), "blocked", "A 401.")],
    "ConsumerWorkerNotStarted": [(rendered(worker=[UNREACHABLE]), "Cannot reach the destination", "Refused.")],
    "ConsumerNotVerified": [
        (rendered(stream("a", "retrying", seen="A 503.")), "retrying", "A 503."),
        (rendered(stream("a", "standby", verified_millis=(NOW - 120) * 1000)), "not verified", "2 min"),
        (rendered(stream("a", verified_millis=None)), "not verified", "never"),
    ],
    "ConsumerBacklogGrowing": [
        (rendered(stream("a", pending=50_913, verified_millis=(NOW - 11) * 1000)), "behind", "the lag is unknown"),
        (rendered(stream("a", pending=1001, lag_seconds=61)), "behind", "61 s"),
    ],
    "ConsumerOutboxStuck": [(rendered(stream("a"), queues=[queue(600)]), "not delivering to indexer", "48,781")],
    "ConsumerLostWrites": [(rendered(stream("a", kept={"lost_create": 287})), "missing lost writes", "287")],
    "ConsumerErasureOverdue": [
        (
            rendered(worker=list(overdue_erasure(UnerasedText(1, "reader"), 24, NOW))),
            "erasure is overdue",
            "transaction",
        )
    ],
    "ConsumerGroupEmpty": [(rendered(groups=[GroupStatus("support", 0, None, None)]), "follows nothing", "no member")],
    "ConsumerDiscoveryStopped": [
        (rendered(groups=[GroupStatus("support", 2, None, "A 502.")]), "cannot look for new members", "A 502."),
        (rendered(groups=[GroupStatus("support", 2, "1970-01-02T00:00:00Z", None)]), "no longer looks", "1970-01-02"),
    ],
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
    html = rendered(busy, queues=[queue(1)])
    assert (texts(html, "h1"), texts(html, "section")) == (["The stream is following"], [])


def test_a_long_first_load_has_no_card():
    assert texts(rendered(stream("a", "loading", verified_millis=None)), "section") == []


def test_a_halt_holds_deliveries_on_purpose_and_hides_no_other_stream_s_problem():
    html = rendered(halted("a"), stream("b", pending=2000, lag_seconds=99), queues=[queue(600)])
    assert texts(html, "h1") == ["1 of 2 streams is halted, with 1 more problem"]
    assert "indexer" not in html


def test_a_halt_shows_its_cause(world):
    following(world)
    eventually(lambda: "The stream is following" in world.get("/")[1])
    lose_history(world)
    html = eventually(lambda: (text := world.get("/")[1]) and "The stream is halted" in text and text)
    assert world.status()["seen"] in unescape(html)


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
    assert commands(html)[0] == "consumer reconcile --all-halted"
    assert re.findall(r'data-words="\w+ (\w+)', html) == ["halted"] * 50 + ["following"] * 450


@pytest.mark.parametrize(("reason", "state"), [("dropping", "halted"), ("handler_missing", "blocked")])
def test_no_glob_is_offered_where_its_command_would_harm_a_healthy_stream(reason, state):
    html = rendered(stream("healthy"), *(stopped_by(reason, state, name, "It stopped.") for name in "ab"))
    assert commands(html) and not [it for it in commands(html) if "*" in it]


def test_a_webhook_that_fails_for_many_streams_is_one_line_with_its_total_and_its_oldest_wait():
    queues = [queue(60 * number, f"s{number}", "retrying", "It answered 502.") for number in range(1, 41)]
    [card] = texts(rendered(*(stream(it.stream) for it in queues), queues=queues), "section")
    assert card.count("502") == 1
    assert "It answered 502. Records waiting: 1,951,240. The oldest message has waited 40 min." in card


def test_a_card_gives_each_cause_with_its_own_streams():
    causes = {"a": "A 503.", "b": "No route.", "c": "A 503.", "d": "Locked.", "e": "Timed out."}
    [card] = texts(rendered(*(stream(name, "retrying", seen=it) for name, it in causes.items())), "section")
    assert all(line in card for line in ("a, c: A 503.", "b: No route.", "d: Locked.", "e: Timed out."))


def test_healthy_rows_keep_their_places_whatever_their_backlogs():
    html = rendered(stream("a", pending=1), stream("b", pending=9), stream("c", pending=5))
    assert re.findall(r'data-words="(\w+)', html) == ["a", "b", "c"]


def test_coverage_gaps_and_the_seven_day_limit_are_shown():
    html = rendered(status_of("inventory", "steamcall", Report("following"), Progress(gaps=2)))
    assert "2 coverage gaps" in html
    assert "seven days" in html


def test_a_message_is_never_offered_as_a_command():
    offered = commands(rendered(halted("a", HOSTILE), stream("b", "retrying", seen=HOSTILE)))
    assert set(offered) == {"consumer diagnose a", "consumer reconcile a", "consumer doctor"}


def test_the_plot_is_broken_where_the_backlog_was_unknown():
    assert outline((0, 0, 10, None, 5), scale=10) == "M112 18h2L116 0h0M120 9h0"


VISITOR = """<iframe src="page" width="WIDTH" height="800"></iframe><pre></pre><script>
const frame = document.querySelector("iframe"), seen = {};
const until = async (condition) => { while (!condition()) await new Promise((go) => setTimeout(go, 100)); };
const find = (selector) => frame.contentDocument.querySelector(selector);
const width = (selector) => find(selector).getBoundingClientRect().width;
const fits = (selector) => [...frame.contentDocument.querySelectorAll(selector)].every(
  (it) => it.getBoundingClientRect().right <= WIDTH && it.scrollWidth <= it.clientWidth + 1);
const copy = (command) => {
  let copied;
  frame.contentDocument.execCommand = () => (copied = frame.contentDocument.getSelection().toString());
  command.focus();
  frame.contentDocument.activeElement.dispatchEvent(new KeyboardEvent("keydown", { key: "Enter", bubbles: true }));
  return copied;
};
const filter = (text) => { find("input").value = text; find("input").dispatchEvent(new Event("input")); };

frame.onload = async () => {
  const page = frame.contentDocument;
  frame.contentWindow.focus();
  page.getSelection().selectAllChildren(find("tbody th"));
  await until(() => page.title.includes("halted"));
  seen.state = find("tbody .badge").textContent;
  seen.selected = page.getSelection().toString();
  seen.injected = find("img, #problems script") !== null;
  seen.page_fits = fits("html, .sheet, section, td, .command");
  seen.copied = copy(find(".command"));

  seen.hidden_at_first = [find("#none"), find(".detail")].every((it) => !it.checkVisibility());
  filter("europe");
  seen.streams_shown = [...page.querySelectorAll("tbody")].filter((it) => it.checkVisibility()).length;
  seen.details_take_the_width = width(".detail td") > 0.9 * width(".sheet") && fits("html, .sheet, .command");
  filter("nothing");
  seen.no_match = find("#none").checkVisibility();

  await until(() => !find("#silence").hidden);
  seen.title = page.title;

  frame.onload = () => {
    const section = find(frame.contentWindow.location.hash);
    seen.runbook_fits = fits("html, table, .script, .command");
    seen.runbook_copied = copy(section.querySelector(".script .command"));
    seen.contents = find("#contents").children.length === frame.contentDocument.querySelectorAll("article h2").length;
    seen.way_back = find("nav a").pathname === "/" && find("nav").getBoundingClientRect().top >= 0;
    document.querySelector("pre").textContent = JSON.stringify(seen);
  };
  find("section a").click();
};
</script>"""


@pytest.mark.parametrize("width", [320, 1280])
def test_in_a_browser_the_page_and_the_runbook_fit_refresh_copy_and_say_when_the_worker_is_gone(width):
    name, asked, port = "search-cache-europe-west", set(), free_port()
    other = stream("second", pending=50_913, lag_seconds=1)
    pages = [rendered(stream(name), other), rendered(halted(name, HOSTILE), other)]

    def answer(request):
        asked.add(request.path)
        if request.path == "/":
            return Outgoing(200, VISITOR.replace("WIDTH", str(width)).encode(), "text/html")
        if request.path == "/runbook":
            pages.append(page.render_runbook(request.query.removeprefix("stream=")))
        elif request.path != "/page" or not pages:
            return Outgoing(502)
        return Outgoing(200, pages.pop(0).encode(), "text/html; charset=utf-8", page.HEADERS)

    with contextlib.closing(Listener(f"127.0.0.1:{port}", answer, what="the page")) as listener:
        listener.start()
        [seen] = texts(browse(port, "--dump-dom", "--virtual-time-budget=8000"), "pre")
    assert json.loads(seen) == {
        "state": "halted",
        "selected": name,
        "injected": False,
        "page_fits": True,
        "copied": f"consumer diagnose {name}",
        "hidden_at_first": True,
        "streams_shown": 1,
        "details_take_the_width": True,
        "no_match": True,
        "title": "The worker is not answering \N{MIDDLE DOT} witness-consumer",
        "runbook_fits": True,
        "runbook_copied": f"consumer diagnose {name}",
        "contents": True,
        "way_back": True,
    }
    assert asked <= {"/", "/page", "/runbook", "/favicon.ico"}
