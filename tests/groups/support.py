"""A world whose config has one group, and no stream of its own."""

from tests.support import eventually

DISCOVER = ("discover", "--key-file", "admin.key")


def grouped(world, agents=0, **settings):
    """Returns each agent's records at the source, by its member's name."""
    shared = {name: value for name, value in world.config["streams"].pop("cache").items() if name != "scope"}
    scopes = {"project_id": "shop", "agent_id": "clerk-*"}
    world.config["groups"] = {"support": shared | {"scopes": scopes} | settings}
    (world.folder / "admin.key").write_text(world.qilbee.issue_admin_key())
    (world.folder / "writer.key").write_text(world.qilbee.writer_key)
    return {member(number): agent(world, f"clerk-{number}") for number in range(agents)}


def member(number):
    return f"support.shop.clerk-{number}"


def agent(world, agent_id, **scope):
    source = world.qilbee.partition(agent_id=agent_id, **scope)
    source.write(3, "creates", words=5)
    return source


def discover(world, *arguments):
    return world.run(*DISCOVER, *arguments, "--json").json()


def names(world, *arguments, code=0):
    return sorted(it["name"] for it in world.run("status", *arguments, "--json", code=code).json()["streams"])


def until_mirrored(world, sources):
    def mirrored():
        return all(world.mirror(name) == source.visible() for name, source in sources.items())

    eventually(mirrored, every=0.1)


def loaded(world, agents=3, **settings):
    sources = grouped(world, agents, **settings)
    discover(world)
    world.once()
    return sources
