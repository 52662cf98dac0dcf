"""Slips in naming the target of `consumer move`."""

import re

from tests.engine.support import loaded


def test_a_slip_is_named_and_nobody_is_told_to_delete_or_restore_a_mirror(world):
    loaded(world)
    (world.folder / "postgres.url").write_text("postgresql://witness:hunter2@127.0.0.1/shop\n")
    for target, said in {"mirror.db": "this very one", "postgres.url": "--to-file", ".": "is a folder"}.items():
        error = " ".join(world.run("move", "--to", target, code=2).err.split())
        assert said in error and not any(word in error for word in ("delete", "backup", "hunter2"))
    world.once()


def test_a_home_folder_that_does_not_exist_is_named(world):
    loaded(world)
    assert "The target must be" in world.run("move", "--to", "~no-such-user/mirror.db", code=2).err
    config = world.folder / "config.toml"
    slip = world.folder / "slip.toml"
    slip.write_text(re.sub(r'"[^"]*mirror\.db"', '"~no-such-user/mirror.db"', config.read_text()))
    assert "home folder" in world.run("status", "--config", str(slip), code=2).err


def test_a_path_that_is_not_text_is_refused_before_a_file_is_made(world):
    loaded(world)
    for target in ("new\udce9.db", "new.db\r"):
        assert "Name another file" in world.run("move", "--to", target, code=2).err
    assert not list(world.folder.glob("new*"))
