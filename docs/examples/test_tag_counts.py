from tag_counts import apply

from consumer.testing import Harness, memory


def test_counts_follow_updates_and_removals():
    with Harness(apply) as mirror:
        mirror.put(memory("a", "Tea is sold out", tags=["tea", "stock"]), memory("b", tags=["tea"]))
        mirror.put(memory("a", "Tea is back", revision=2, tags=["tea"]))
        mirror.remove("b", reason="expired")
        assert mirror.rows("SELECT tag, records FROM tag_counts") == [("tea", 1)]
