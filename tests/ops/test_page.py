import contextlib
import re
from html import unescape

from consumer.net.listener import Listener, Outgoing
from consumer.ops import page
from consumer.ops.plot import outline
from consumer.ops.status import status, trouble_first
from consumer.reasons import explain
from consumer.store.streams import Progress, Report
from tests.ops.browser import browse
from tests.ops.support import following, lose_history
from tests.support import eventually, free_port

HOSTILE = '</p><script>document.title="owned"</script><img src=x> "`rm -rf /`"'


def healthy(name):
    return status(name, "qilbeedb", Report("following", pending=0), Progress())


def halted(name, seen="The source lost history."):
    report = Report("halted", "history_incompatible", explain(name, "history_incompatible", seen))
    return status(name, "qilbeedb", report, Progress())


def rendered(*streams):
    return page.render(page.View(trouble_first(streams), {}, now=0, ready=True, responsive=True))


def commands(html):
    return [unescape(command) for command in re.findall(r'<code class="command"[^>]*>(.*?)</code>', html)]


def test_a_halt_shows_its_cause_and_the_commands_to_copy(world):
    following(world)
    eventually(lambda: "The stream is following" in world.get("/")[1])
    lose_history(world)
    html = eventually(lambda: (text := world.get("/")[1]) and "The stream is halted" in text and text)
    [stream] = world.run("status", "--json", code=3).json()["streams"]
    assert stream["message"].partition(" Next:")[0] in unescape(html)
    assert commands(html) == ["consumer diagnose cache", "consumer reconcile cache"]


def test_of_500_streams_the_halted_come_first_and_share_one_card():
    html = rendered(*(healthy(f"a{n}") for n in range(450)), *(halted(f"z{n}") for n in range(50)))
    assert "50 of 500 streams are halted" in html
    assert html.count("<section") == 1
    assert "consumer reconcile --all-halted" in commands(html)
    assert re.findall(r'data-words="\w+ (\w+)', html) == ["halted"] * 50 + ["following"] * 450


def test_coverage_gaps_and_the_seven_day_limit_are_shown():
    html = rendered(status("inventory", "steamcall", Report("following"), Progress(gaps=2)))
    assert "2 coverage gaps" in html
    assert "seven days" in html


def test_a_message_is_never_offered_as_a_command():
    assert "rm -rf /" not in commands(rendered(halted("a", HOSTILE), halted("b", HOSTILE)))


def test_the_plot_is_broken_where_the_backlog_was_unknown():
    assert outline((0, 0, 10, None, 5), scale=10) == "M112 18h2L116 0h0M120 9h0"


def test_in_a_browser_it_refreshes_itself_keeps_text_as_text_and_says_when_the_worker_is_gone():
    pages, asked, port = [rendered(healthy("cache")), rendered(halted("cache", HOSTILE))], set(), free_port()

    def answer(request):
        asked.add(request.path)
        if request.path != "/" or not pages:
            return Outgoing(502)
        return Outgoing(200, pages.pop(0).encode(), "text/html; charset=utf-8", page.HEADERS)

    with contextlib.closing(Listener(f"127.0.0.1:{port}", answer, what="the page")) as listener:
        listener.start()
        shown = browse(port, "--dump-dom", "--virtual-time-budget=8000")
    assert "<title>The stream is halted" in shown
    assert "&lt;script&gt;" in shown
    assert "<img" not in shown
    assert '<p id="silence" role="alert">' in shown
    assert asked <= {"/", "/favicon.ico"}
