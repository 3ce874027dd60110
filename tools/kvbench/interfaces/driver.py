"""Times the features at one size through one interface, and prints their milliseconds as JSON."""

import argparse
import importlib
import json
import os
import sys
import traceback
from pathlib import Path

from interfaces.batch import Interface, Place
from interfaces.features import FEATURES, SIZES, Times, Trial

# The module and the class of each. They are imported late, since their requirements clash.
INTERFACES = {
    "floor": ("floor", "Floor"),
    "cpp": ("native", "Cpp"),
    "c": ("native", "C"),
    "ps": ("native", "Ps"),
    "mpi": ("native", "Mpi"),
    "numpy": ("with_numpy", "NumPy"),
    "torch": ("with_torch", "Tensors"),
    "optimizer": ("with_torch", "Optimizer"),
    "gloo": ("with_torch", "Gloo"),
    "plugin": ("with_mxnet", "PlugIn"),
    "mxnet": ("with_mxnet", "DistSync"),
}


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
    module, kind = INTERFACES[arguments.interface]
    place = Place(arguments.build, arguments.rank, arguments.ranks, arguments.rendezvous)
    interface: Interface = getattr(importlib.import_module(f"interfaces.{module}"), kind)(place)
    trial = Trial(interface, arguments.size, arguments.folder)
    medians: Times = {}
    for name in arguments.feature or FEATURES:
        if not (repeats := FEATURES[name].repeats.get(arguments.size)):
            continue
        try:
            medians |= FEATURES[name].medians(trial, arguments.repeats or repeats)
        except Exception:
            traceback.print_exc()
            print(f"{name} failed through {arguments.interface}", file=sys.stderr, flush=True)
            os._exit(1)  # A clean exit would wait for the other ranks.
    # One write, so that the lines of ranks which share a pipe do not mix.
    sys.stdout.write(json.dumps(medians) + "\n")
    sys.stdout.flush()
    interface.close()


if __name__ == "__main__":
    main()
