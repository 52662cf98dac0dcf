"""Runs the image as deploy/kubernetes/base does. `make test-container` builds the image and starts this file."""

import json
import os
import subprocess
import uuid

import httpx
import pytest
import yaml

from consumer.sandbox import Qilbee, Server
from tests.container.podman import IMAGE, PODMAN, ULIMITS
from tests.deploy.support import DEPLOY, VERSION, output, replaced
from tests.support import eventually

MANIFESTS = DEPLOY / "kubernetes/base"
POD = yaml.safe_load((MANIFESTS / "deployment.yaml").read_text())["spec"]["template"]["spec"]
[CONTAINER] = POD["containers"]
USER = POD["securityContext"]
STREAM = "search-cache"
# A worker that listens on its default address, 127.0.0.1, does not answer here, just as it would not answer a kubelet.
POD_ADDRESS = "127.0.0.2"
READER = f"""
import consumer, json
with consumer.Mirror("mirror.db") as mirror:
    print(json.dumps({{it.record_id: it.revision for it in mirror.records("{STREAM}")}}))
"""


def make_volume(folder, volume, files):
    """Lays a volume out as the kubelet does. Root owns it, and the pod reaches it through its fsGroup."""
    folder.mkdir()
    for name, text in files.items():
        (folder / name).write_text(text)
        (folder / name).chmod(volume.get("secret", {}).get("defaultMode", 0o644))
    for path in (folder, *folder.iterdir()):
        os.chown(path, 0, USER["fsGroup"])
    folder.chmod(0o2775)


def options_from_manifest(folder):
    """Translates the manifest into options of `podman run`, since `podman kube play` 4.3 crashes on a Secret."""
    security = CONTAINER["securityContext"]
    memory = CONTAINER["resources"]["limits"]["memory"].replace("Mi", "m")
    options = [
        f"--user={USER['runAsUser']}:{USER['runAsGroup']}",
        f"--group-add={USER['fsGroup']}",
        f"--read-only={security['readOnlyRootFilesystem']}",
        "--read-only-tmpfs=false",  # Podman would otherwise add writable folders that a pod does not have.
        f"--security-opt=no-new-privileges={not security['allowPrivilegeEscalation']}",
        f"--memory={memory}",
        f"--memory-swap={memory}",
        f"--stop-timeout={POD['terminationGracePeriodSeconds']}",
    ]
    options += [f"--cap-drop={name}" for name in security["capabilities"]["drop"]]
    options += [f"--env={it['name']}={it['value']}" for it in CONTAINER["env"]]
    for mount in CONTAINER["volumeMounts"]:
        access = "ro" if mount.get("readOnly") else "rw"
        options.append(f"--volume={folder / mount['name']}:{mount['mountPath']}:{access}")
    return options


class Pod:
    """The manifest's one container, with the calls that a kubelet and kubectl would make."""

    def __init__(self, folder):
        self.name = f"witness-consumer-test-{uuid.uuid4().hex}"
        # The "host" network is the namespace that __main__.py made for this test.
        options = [f"--name={self.name}", "--network=host", *ULIMITS, *options_from_manifest(folder)]
        output(*PODMAN, "create", *options, IMAGE, *CONTAINER["args"])

    def podman(self, *arguments):
        return output(*PODMAN, *arguments, self.name)

    def start(self):
        self.podman("start")
        eventually(lambda: self.passes("startupProbe"), seconds=60)

    def exec(self, *command, code=0, stdin=""):
        """Does what `kubectl exec -i` does, and returns the standard output."""
        words = [*PODMAN, "exec", "--interactive", self.name, *command]
        done = subprocess.run(words, input=stdin, capture_output=True, text=True, timeout=90)
        assert done.returncode == code, done.stdout + done.stderr
        return done.stdout

    def get(self, path, port="ops"):
        [number] = (it["containerPort"] for it in CONTAINER["ports"] if it["name"] == port)
        return httpx.get(f"http://{POD_ADDRESS}:{number}{path}", trust_env=False)

    def passes(self, probe):
        try:
            return self.get(**CONTAINER[probe]["httpGet"]).is_success
        except httpx.TransportError:
            return False

    def until_state(self, state):
        eventually(lambda: [it["state"] for it in self.get("/status").json()["streams"]] == [state], seconds=60)

    def records(self):
        """Reads the mirror as an application in the pod would, and returns each record's revision by its id."""
        return json.loads(self.exec("python", "-", stdin=READER))

    def until_in_step(self, source):
        revisions = {key: json.loads(text)["revision"] for key, text in source.visible().items()}
        self.until_state("following")
        eventually(lambda: self.records() == revisions, seconds=60, every=0.5)


@pytest.fixture
def qilbee():
    return Qilbee()


@pytest.fixture
def server(qilbee):
    isolated = os.readlink("/proc/self/ns/net") != os.readlink(f"/proc/{os.getppid()}/ns/net")
    assert isolated, "The container listens on every address, so run this only through `make test-container`."
    with Server(qilbee) as started:
        yield started


@pytest.fixture
def pod(tmp_path, qilbee, server):
    config = replaced((MANIFESTS / "config.toml").read_text(), {"https://qilbeedb.example:7474": server.url})
    files = {"config": {"config.toml": config}, "secrets": {"api.key": qilbee.key}}
    for volume in POD["volumes"]:
        make_volume(tmp_path / volume["name"], volume, files.get(volume["name"], {}))
    made = Pod(tmp_path)
    try:
        made.start()
        yield made
    finally:
        print(made.podman("logs"))  # pytest shows this if the test fails.
        made.podman("rm", "--force", "--time=0")


def test_the_worker_is_confined_and_the_image_is_complete(pod, qilbee):
    process = dict(line.split(":\t", 1) for line in pod.exec("cat", "/proc/1/status").splitlines())
    assert process["Name"] == "consumer"
    assert set(process["Uid"].split()) == {"10001"}
    assert (int(process["CapBnd"], 16), process["NoNewPrivs"], process["Seccomp"]) == (0, "1", "2")
    assert "ro" in pod.exec("findmnt", "--noheadings", "--output=VFS-OPTIONS", "/").strip().split(",")
    assert int(pod.podman("inspect", "--format={{.HostConfig.Memory}}")) == 256 * 2**20

    assert pod.exec("consumer", "--version").split()[-1] == VERSION
    assert "history_incompatible" in pod.get("/runbook").text
    pod.exec("python", "-c", "import psycopg, redis")
    qilbee.partition().write(20, "creates")
    pod.until_in_step(qilbee.partition())
    pod.exec("consumer", "doctor")


@pytest.mark.timeout(300)
def test_a_restore_is_repaired_by_exec_and_sigterm_stops_the_worker_cleanly(pod, qilbee, server):
    source = qilbee.partition()
    source.write(2000, "creates")
    erased = source.create("Erased on request")
    pod.until_in_step(source)
    assert pod.passes("livenessProbe") and pod.passes("readinessProbe")

    backup = qilbee.backup()
    source.delete(erased)
    source.create("Written after the backup")
    pod.until_in_step(source)
    qilbee.restore(backup)
    server.drop_connections()
    pod.until_state("halted")
    # A halted pod must not be restarted under the operator who is repairing it.
    assert pod.passes("livenessProbe") and pod.passes("readinessProbe")

    reconcile = ("consumer", "reconcile", STREAM, "--apply", "--evidence", "INC-1")
    pod.exec(*reconcile, code=3)
    assert erased in source.visible()
    pod.exec(*reconcile, "--put-back", "--key-file", "/dev/stdin", stdin=qilbee.writer_key + "\n")
    assert erased not in source.visible()
    assert sum("Written after the backup" in text for text in source.visible().values()) == 1
    pod.until_in_step(source)
    assert json.loads(pod.exec("consumer", "status", "--json"))["streams"][0]["kept"] == {}

    # Podman sends SIGTERM, and kills a worker that outlasts the grace period. The exit code would then be 137.
    pod.podman("stop")
    assert pod.podman("inspect", "--format={{.State.ExitCode}} {{.State.OOMKilled}}").split() == ["0", "false"]
    source.create("Written while the pod was down")
    pod.start()
    pod.until_in_step(source)
    log = pod.podman("logs")
    assert qilbee.key not in log and "Traceback" not in log
