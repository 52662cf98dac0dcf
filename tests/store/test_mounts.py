"""SQLite is refused on a network file system. The list of mounts is the test's own."""

from functools import partial

import pytest

from consumer.store.sqlite import locks


def use_mounts(path):
    locks.MOUNTS = path


def mounted(world, *entries):
    lines = [
        f"{number} 1 0:{number} / {str(point).replace(' ', chr(92) + '040')} rw shared:1 - {kind} host:/share rw\n"
        for number, (point, kind) in enumerate([("/", "ext4"), *entries], 20)
    ]
    (world.folder / "mountinfo").write_text("".join(lines))
    return partial(use_mounts, world.folder / "mountinfo")


@pytest.mark.parametrize("kind", ["nfs4", "cifs", "ceph", "fuse.glusterfs"])
def test_run_and_doctor_refuse_it_through_a_link_and_before_the_file_exists(world, kind):
    (share := world.folder / "the share").mkdir()
    world.destination.path.symlink_to(share / "mirror.db")
    before = mounted(world, (share, kind))
    for said in (world.once(code=2, before=before).err, world.run("doctor", code=1, before=before).out):
        assert f"network file system ({kind})" in said and "PostgreSQL" in said
    assert not list(share.iterdir())


def test_a_local_disk_mounted_inside_a_share_or_beside_one_is_used(world):
    world.source.create()
    entries = (world.folder.parent, "nfs"), (world.folder, "nfs"), (world.folder, "xfs"), (world.folder / "mir", "nfs")
    world.once(before=mounted(world, *entries))
    assert len(world.mirror()) == 1


@pytest.mark.skipif(not locks.MOUNTS.exists(), reason="only Linux lists its mounts there")
def test_the_real_list_is_understood():
    assert locks.file_system_of(locks.MOUNTS) == "proc"
