"""The commands that act on all routines, beside those of the first release."""

import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack, closing
from pathlib import Path

from benchmarks.figures import Figure
from benchmarks.installation import Site
from benchmarks.rig import Data
from tests.support.release import unpacked

RELEASE = "590e1d9"
COMMANDS = ("export -o all.yaml", "apply all.yaml", "validate", "pause --all")


def commands(rig):
    """Each is timed once, since the first release takes minutes."""
    data, seconds = Data(rows=100_000, owners=100_000), defaultdict(list)
    with ExitStack() as stack:

        def folder():
            return Path(stack.enter_context(tempfile.TemporaryDirectory()))

        sites = {}
        for name, environment in (("now", {}), ("then", unpacked(RELEASE, folder()))):
            url = stack.enter_context(rig.database(data))
            site = stack.enter_context(closing(Site(folder(), url, rig.sink)))
            site.configure(entities={"Tasks": {"table": "tasks"}})
            site.command("migrate", **environment)
            site.add_many(range(data.owners))
            site.command("run", "--once", **environment)
            site.vacuum()
            sites[name] = site, environment
        for command in COMMANDS:
            for name, (site, environment) in sites.items():
                started = time.monotonic()
                site.command(*command.split(), **environment)
                seconds[command, name].append(time.monotonic() - started)
    for command in COMMANDS:
        name = f"wakegate {command}, 100,000 routines"
        yield Figure(
            name, "s", seconds[command, "now"], 1 / 5, seconds[command, "then"], "0.1.0", at_most=True
        )
