"""The manifests, built by kubectl and checked against the schemas. No cluster takes part."""

import functools
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import yaml

from tests.deploy.support import DEPLOY, ROOT, output, replaced
from tests.groups.support import agent, member
from tests.ops.support import figure
from tests.support import eventually, tool

MANIFESTS = DEPLOY / "kubernetes"


def respell_for_old_kubectl(path):
    """Before 1.21 (Debian 12 has 1.20) folders go under `bases`, and patches in files of their own."""
    written = yaml.safe_load(path.read_text())
    written["bases"] = [name for name in written["resources"] if (path.parent / name).is_dir()]
    written["resources"] = [name for name in written["resources"] if name not in written["bases"]]
    patches = {f"patch-{number}.yaml": it["patch"] for number, it in enumerate(written.pop("patches", []))}
    for name, patch in patches.items():
        (path.parent / name).write_text(patch)
    path.write_text(yaml.safe_dump(written | {"patchesStrategicMerge": list(patches)}))


@functools.cache
def built(overlay):
    """Its objects, by kind."""
    kubectl = tool("kubectl", "kubernetes-client")
    minor = json.loads(output(kubectl, "version", "--client", "-o", "json"))["clientVersion"]["minor"]
    with tempfile.TemporaryDirectory() as folder:
        copy = shutil.copytree(MANIFESTS, Path(folder, "kubernetes"))
        for path in copy.glob("*/kustomization.yaml") if int(minor.rstrip("+")) < 21 else ():
            respell_for_old_kubectl(path)
        return {it["kind"]: it for it in yaml.safe_load_all(output(kubectl, "kustomize", copy / overlay)) if it}


def pod_of(objects):
    return objects["Deployment"]["spec"]["template"]


def test_the_manifests_match_the_kubernetes_schemas(tmp_path):
    objects = [*built("base").values(), *built("postgres").values(), *built("discover").values()]
    (tmp_path / "all.yaml").write_text(yaml.safe_dump_all(objects))
    report = output(Path(sys.executable).with_name("kubernetes-validate"), "--strict", tmp_path / "all.yaml")
    assert report.count("INFO") == len(objects) == 12


def test_the_overlay_has_two_replicas_a_budget_and_no_claim():
    objects = built("postgres")
    assert objects["Deployment"]["spec"]["replicas"] == 2
    assert objects["PodDisruptionBudget"]["spec"]["selector"]["matchLabels"] == pod_of(objects)["metadata"]["labels"]
    assert "persistentvolumeclaim" not in json.dumps(objects).lower()


def test_the_service_monitor_reaches_the_pod_under_the_job_name_that_the_rules_expect():
    service, monitor = built("base")["Service"], built("monitoring")["ServiceMonitor"]["spec"]
    pod = pod_of(built("base"))
    assert monitor["selector"]["matchLabels"] == service["metadata"]["labels"]
    assert service["metadata"]["labels"][monitor["jobLabel"]] == "witness-consumer"
    assert service["spec"]["selector"] == pod["metadata"]["labels"]
    [port] = service["spec"]["ports"]
    assert monitor["endpoints"][0]["port"] == port["name"]
    assert port["targetPort"] == pod["spec"]["containers"][0]["ports"][0]["name"]


def test_the_prometheus_rule_holds_the_same_rules_as_the_plain_file():
    wrapped = (MANIFESTS / "monitoring/prometheus-rule.yaml").read_text()
    assert wrapped == output(MANIFESTS / "monitoring/wrap-rules.sh")
    assert yaml.safe_load(wrapped)["spec"] == yaml.safe_load((DEPLOY / "prometheus/rules.yml").read_text())


def test_the_image_is_built_from_files_that_the_context_admits_and_runs_as_the_pod_s_user():
    dockerfile = (DEPLOY / "Dockerfile").read_text()
    copied = {name for names in re.findall(r"^COPY ([^-].*) \S+$", dockerfile, re.MULTILINE) for name in names.split()}
    assert copied == set(re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE))
    assert all((ROOT / name).exists() for name in copied)
    user = pod_of(built("base"))["spec"]["securityContext"]
    assert f"USER {user['runAsUser']}:{user['runAsGroup']}" in dockerfile


@pytest.mark.both
def test_the_daemon_runs_from_the_pod_s_own_config_arguments_and_probes(world):
    objects = built("postgres" if world.destination.kind == "postgres" else "base")
    pod = pod_of(objects)["spec"]
    [container] = pod["containers"]
    [port] = container["ports"]
    mounts = {mount["name"]: mount["mountPath"] for mount in container["volumeMounts"] if mount["name"] != "tmp"}
    moves = {path: world.folder / name for name, path in mounts.items()}
    moves |= {"https://qilbeedb.example:7474": world.server.url}
    moves |= {f"0.0.0.0:{port['containerPort']}": f"127.0.0.1:{world.port}"}
    files = {
        "config": objects["ConfigMap"]["data"],
        "secrets": {"api.key": world.qilbee.key, "database.url": world.destination.url},
    }
    for name in mounts:
        (world.folder / name).mkdir()
        for file, text in files.get(name, {}).items():
            (world.folder / name / file).write_text(replaced(text, moves))
    env = {variable["name"]: replaced(variable["value"], moves) for variable in container["env"]}
    assert env["CONSUMER_OPS__LISTEN"] == f"127.0.0.1:{world.port}"
    if world.destination.kind == "postgres":
        env["CONSUMER_DESTINATION__SCHEMA"] = world.destination.schema

    world.source.write(20, "creates")
    daemon = world.start(*container["args"], env=env)
    eventually(lambda: figure(world, "consumer_records", stream="search-cache") == 20)
    for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
        assert container[probe]["httpGet"]["port"] == port["name"]
        assert world.get(container[probe]["httpGet"]["path"])[0] == 200
    assert "Plan for search-cache" in world.run("reconcile", "search-cache", env=env).out
    assert daemon.stop().code == 0


def test_only_the_sidecar_has_the_administrators_key_and_it_records_members(world):
    objects = built("discover")
    worker, sidecar = pod_of(objects)["spec"]["containers"]
    assert "admin" not in json.dumps(worker) and worker["image"] == sidecar["image"]
    moves = {mount["mountPath"]: world.folder for mount in sidecar["volumeMounts"]}
    moves |= {"https://qilbeedb.example:7474": world.server.url}
    (world.folder / "config.toml").write_text(replaced(objects["ConfigMap"]["data"]["config.toml"], moves))
    (world.folder / "admin.key").write_text(world.qilbee.issue_admin_key())
    env = {variable["name"]: replaced(variable["value"], moves) for variable in sidecar["env"]}
    env["PATH"] = f"{Path(sys.executable).parent}:{os.defpath}"
    agent(world, "clerk-0")
    command = [replaced(word, moves) for word in sidecar["command"]]
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True, start_new_session=True) as loop:
        try:
            assert "New members: 1." in loop.stdout.readline()
        finally:
            os.killpg(loop.pid, signal.SIGKILL)
    assert world.state(member(0)) == ("stopped", None)
