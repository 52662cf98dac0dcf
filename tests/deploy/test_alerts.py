"""The alert rules, the routing and the dashboard, against the real Prometheus tools."""

import json
import re

import pytest
import yaml

from consumer.ops.page import sections, text
from consumer.reasons import BLOCKS, HALTS
from tests.deploy.monitoring import SHIPPED, Monitoring, alert_rules
from tests.deploy.support import DEPLOY, ROOT, output, replaced
from tests.effects.support import Hook
from tests.ops.support import figure, following, lose_history
from tests.support import eventually, free_port, tool


def test_the_rule_tests_pass_and_show_every_alert_firing():
    assert "SUCCESS" in output(tool("promtool", "prometheus"), "test", "rules", SHIPPED / "rules.test.yml")
    cases = yaml.safe_load((SHIPPED / "rules.test.yml").read_text())["tests"]
    fired = {check["alertname"] for case in cases for check in case.get("alert_rule_test", []) if "exp_alerts" in check}
    assert fired == {rule["alert"] for rule in alert_rules()}


@pytest.mark.parametrize(("severity", "receiver"), [("critical", "pager"), ("warning", "tickets")])
def test_only_a_critical_alert_is_routed_to_the_pager(severity, receiver):
    amtool, config = tool("amtool", "prometheus-alertmanager"), f"--config.file={SHIPPED / 'alertmanager.yml'}"
    assert output(amtool, "config", "routes", "test", config, f"severity={severity}").split()[0] == receiver


@pytest.mark.parametrize("rule", alert_rules(), ids=lambda rule: rule["alert"])
def test_an_alert_is_documented_and_links_to_a_section_of_the_runbook(rule):
    anchor = re.fullmatch(r"`consumer runbook (.*)`, or /runbook#\1 on a worker", rule["annotations"]["runbook"])[1]
    wanted = set(HALTS | BLOCKS) if "$labels.reason" in anchor else {anchor}
    assert wanted <= set(sections(text()))
    assert f"| `{rule['alert']}` | {rule['labels']['severity']} |" in (ROOT / "docs/monitoring.md").read_text()


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_a_restore_that_halts_fifty_streams_is_one_page_which_reconciling_resolves(world):
    sources = {f"shop-{n}": world.qilbee.partition(agent_id=f"agent-{n}") for n in range(49)}
    for number, (name, source) in enumerate(sources.items()):
        world.add_stream(name, f"agent-{number}")
        source.write(1, "creates")
    following(world)
    with Monitoring(world) as monitoring:
        monitoring.start_alertmanager()
        monitoring.start_prometheus()
        backup = world.qilbee.backup()
        for source in (world.source, *sources.values()):
            source.write(3, "creates")
        for name, source in (sources | {"cache": world.source}).items():
            world.until_in_step(name, source)
        eventually(lambda: len(monitoring.query("consumer_pending_positions")) == 50, 60, 0.5)

        world.restore(backup)
        [page] = eventually(lambda: list(monitoring.pages), 60, 0.5)
        assert (page["status"], page["commonLabels"]["reason"]) == ("firing", "history_incompatible")
        assert {alert["labels"]["stream"] for alert in page["alerts"]} == {"cache", *sources}
        assert "cache is halted: history_incompatible" in [it["annotations"]["summary"] for it in page["alerts"]]

        world.run("reconcile", "--all-halted", "--allow-revived", "--apply", "--evidence", "INC-1")
        eventually(lambda: monitoring.pages[-1]["status"] == "resolved", 120, 0.5)
        assert {page["groupKey"] for page in monitoring.pages} == {page["groupKey"]}
        assert not monitoring.tickets


@pytest.mark.slow
def test_every_query_of_the_dashboard_finds_data(world, request):
    dashboard = json.loads((DEPLOY / "grafana/dashboard.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    variables = [it["query"] for it in dashboard["templating"]["list"] if it["type"] == "query"]
    queries += [re.fullmatch(r"label_values\((.*), \w+\)", query)[1] for query in variables]
    everything = {"$namespace": ".*", "$stream": ".*", "$__rate_interval": "1m"}

    hook = Hook(world)
    request.addfinalizer(hook.close)
    hook.fail(500)
    (world.folder / "steamcall.key").write_text("unused")
    nowhere = {"url": f"http://127.0.0.1:{free_port()}", "api_key_file": "steamcall.key"}
    world.config["streams"]["inventory"] = {"source": "steamcall", "project_id": "prj_" + "0" * 32, **nowhere}
    following(world)
    eventually(lambda: figure(world, "consumer_webhook_failures_total", stream="cache"))
    with Monitoring(world) as monitoring:

        def all_answered():
            queries[:] = [query for query in queries if not monitoring.query(replaced(query, everything))]
            return not queries

        monitoring.start_prometheus("1s")
        eventually(lambda: monitoring.query("consumer_lag_seconds"), 60, 0.5)
        all_answered()
        lose_history(world)
        eventually(all_answered, 30, 0.5)
