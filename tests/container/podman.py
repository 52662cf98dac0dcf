"""How the container test calls Podman, and the names of its two images."""

BASE = "localhost/witness-consumer-test-base"
IMAGE = "localhost/witness-consumer-test"

# runc and cgroupfs also work on a machine that has the first version of cgroups, or that does not run systemd.
PODMAN = ("podman", "--runtime=runc", "--cgroup-manager=cgroupfs")
# Podman's default limits are higher than many machines allow, and a container would then fail to start.
ULIMITS = ("--ulimit=nofile=4096:4096", "--ulimit=nproc=4096:4096")
