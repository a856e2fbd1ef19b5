"""The GPU check, which needs no dataset and no DVC: `python -m benchmarks.gpu`.

Each computation runs on the CPU and on the GPU, on synthetic data, and the results must agree. Training on
the GPU must also repeat, resume and export exactly. It then times guidecap and the baselines on the same GPU.
It downloads SmolVLM; all other weights are random.
"""

import argparse
import subprocess
import sys

from benchmarks.suite import list_library_benchmarks
from benchmarks.timing import TABLE_HEADER, create_temporary_data, run_benchmark
from guidecap.compute.device import find_device

# A module, and its arguments after the data directory.
CHECKS = [
    ["benchmarks.device_agreement"],
    ["benchmarks.reproducibility", "emb-glstm"],
    ["benchmarks.reproducibility", "transformer"],
]
BENCHMARK_PREFIXES = ("bound", "features", "training", "search", "retrieval", "decoders", "smolvlm")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="timing rounds; 0 runs only the checks")
    arguments = parser.parse_args()
    if find_device().type == "cpu":
        sys.exit("There is no GPU to check.")

    with create_temporary_data("gpu") as data:
        exit_codes = [
            subprocess.call([sys.executable, "-m", module_name, str(data.directory), *check_arguments])
            for module_name, *check_arguments in CHECKS
        ]
        if any(exit_codes):
            sys.exit("A check failed.")
        if not arguments.rounds:
            return
        print("\n" + TABLE_HEADER)
        for benchmark in list_library_benchmarks(data):
            if benchmark.name.startswith(BENCHMARK_PREFIXES):
                run_benchmark(benchmark.exclude_implementations(["ONNX"]), arguments.rounds)


if __name__ == "__main__":
    main()
