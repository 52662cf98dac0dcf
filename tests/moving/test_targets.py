"""Slips in naming the target of `consumer move`."""

from tests.engine.support import loaded


def test_a_slip_is_named_and_nobody_is_told_to_delete_or_restore_a_mirror(world):
    loaded(world)
    (world.folder / "postgres.url").write_text("postgresql://witness:hunter2@127.0.0.1/shop\n")
    for target, said in {"mirror.db": "this very one", "postgres.url": "--to-file", ".": "is a folder"}.items():
        error = " ".join(world.run("move", "--to", target, code=2).err.split())
        assert said in error and not any(word in error for word in ("delete", "backup", "hunter2"))
    world.once()
