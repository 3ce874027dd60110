"""Times the features at one size through one interface, and prints their milliseconds as JSON."""

import argparse
import json
import os
import pkgutil
import sys
import traceback
from pathlib import Path

from harness.parts.interfaces import INTERFACES
from interfaces.batch import Interface, Place
from interfaces.features import FEATURES, SIZES, Times, Trial


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("interface", choices=INTERFACES)
    parser.add_argument("size", choices=SIZES)
    parser.add_argument("--build", type=Path, required=True)
    parser.add_argument("--folder", type=Path, required=True, help="the same for every rank")
    parser.add_argument("--feature", action="append", choices=FEATURES, help="(all)")
    parser.add_argument("--repeats", type=int, help="(each feature's own)")
    parser.add_argument("--rank", type=int, default=0)
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--rendezvous", type=Path)
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    chosen = arguments.interface
    place = Place(arguments.build, chosen, arguments.rank, arguments.ranks, arguments.rendezvous)
    # Only the chosen one is imported, since their requirements clash.
    interface: Interface = pkgutil.resolve_name(f"interfaces.{INTERFACES[chosen].driver}")(place)
    trial = Trial(interface, arguments.size, arguments.folder)
    medians: Times = {}
    for name in arguments.feature or FEATURES:
        if not (repeats := FEATURES[name].repeats.get(arguments.size)):
            continue
        try:
            medians |= FEATURES[name].medians(trial, arguments.repeats or repeats)
        except Exception:
            traceback.print_exc()
            print(f"{name} failed through {chosen}", file=sys.stderr, flush=True)
            os._exit(1)  # A clean exit would wait for the other ranks.
    # One write, so that the lines of ranks which share a pipe do not mix.
    sys.stdout.write(json.dumps(medians) + "\n")
    sys.stdout.flush()
    interface.close()


if __name__ == "__main__":
    main()
