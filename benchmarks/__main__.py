"""Run the named benchmarks, or all of them, each in a fresh process on one thread."""

import argparse
import os
import subprocess
import sys

BENCHMARKS = (
    "evidence",
    "calibration",
    "activations",
    "tables",
    "safeguards",
    "scaling",
    "targets",
    "nist",
    "small_jobs",
    "likelihoods",
    "dependence",
    "shards",
    "curvature",
    "digits",
    "confidence",
    "trained",
    "beyond",
    "pretrained",
    "large",
    "uci",
    "estimators",
    "raw_tables",
    "everyday",
    "everyday_ablations",
    "questions",
    "optimisation",
    "selection",
    "steps",
    "methods",
    "sampling",
    "vae",
    "topics",
)
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
#: The others compare with peers that run only on a CPU, or measure quality and not speed.
ON_ANY_DEVICE = ("scaling", "shards", "curvature")

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("names", nargs="*", help=", ".join(BENCHMARKS))
parser.add_argument("--device", default="cpu", help=f"such as cuda, for {', '.join(ON_ANY_DEVICE)}")
options = parser.parse_args()
available = BENCHMARKS if options.device == "cpu" else ON_ANY_DEVICE
if unknown := set(options.names) - set(available):
    parser.error(f"{', '.join(unknown)}: on {options.device}, choose from {', '.join(available)}.")
for name in options.names or available:
    print(f"\n## {name}\n", flush=True)
    environment = os.environ | ONE_THREAD | {"BENCHMARK_DEVICE": options.device}
    subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], env=environment, check=True)
