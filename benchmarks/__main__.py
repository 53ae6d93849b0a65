"""Run the workloads that are named, or the standard ones, and print each figure beside its target."""

import argparse
import json
from dataclasses import asdict
from pathlib import Path

from benchmarks import (
    commands,
    entities,
    figures,
    fronts,
    keys,
    learning,
    overheads,
    polls,
    reaction,
    sweeps,
    tokens,
    wide,
)
from benchmarks.rig import Rig

STANDARD = (
    sweeps.gates,
    sweeps.bulk,
    sweeps.wakes,
    reaction.reaction,
    polls.polls,
    wide.policies,
    keys.keys,
    entities.webhooks,
    entities.api,
    commands.commands,
    overheads.idle,
    overheads.writers,
    overheads.start,
)
WORKLOADS = {
    each.__name__: each
    for each in (
        *STANDARD,
        sweeps.no_index,
        sweeps.scale,
        tokens.tokens,
        wide.shapes,
        wide.places,
        fronts.fronts,
        learning.learning,
        learning.refit,
    )
}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--peers", type=Path, default=Path("build/peers/bin/python"), help="a Python that has the peers"
    )
    parser.add_argument("--save", type=Path, help="write every sample to this JSON file")
    parser.add_argument("--chart", type=Path, help="draw the rates beside the peers' in this SVG file")
    learning.options(parser)
    given = parser.parse_args()
    if unknown := set(given.workloads) - WORKLOADS.keys():
        parser.error(f"no such workload: {', '.join(unknown)}")
    measured = []
    print(figures.HEADER)
    for workload in [WORKLOADS[name] for name in given.workloads] or STANDARD:
        with Rig(given.peers.absolute(), given.rounds, given) as rig:
            for figure in workload(rig):
                measured.append(figure)
                print(figures.row(figure), flush=True)
    saved = json.dumps([asdict(each) for each in measured])
    if given.save:
        given.save.write_text(saved)
    if given.chart:
        rig.beside("chart.py", given.chart, given=saved)
    missed = [each for each in measured if not each.is_met]
    print(f"\n{len(missed)} of {sum(each.target is not None for each in measured)} targets missed")


if __name__ == "__main__":
    main()
