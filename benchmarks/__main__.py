"""Time each component against its baseline: `make bench`, or `python -m benchmarks training search`."""

import argparse
import os
from contextlib import nullcontext
from pathlib import Path

from benchmarks.suite import list_command_benchmarks, list_library_benchmarks, list_llama_cpp_benchmarks
from benchmarks.synthetic_data import DATA_SIZES
from benchmarks.timing import TABLE_HEADER, create_temporary_data, occupy_one_core, run_benchmark

# ONNX Runtime has no such variable, so its rows are not restricted to AVX2.
AVX2_ENVIRONMENT = {
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help="run only the benchmarks whose names have these prefixes")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--size", choices=DATA_SIZES, default="flickr8k", help="the synthetic data's size")
    parser.add_argument("--photos", type=Path, help="a directory of JPEG files to replace the synthetic ones")
    parser.add_argument("--avx2", action="store_true", help="restrict a newer processor to AVX2")
    parser.add_argument("--images", type=int, default=0, help="the image count of each benchmark on images")
    parser.add_argument(
        "--skip", nargs="+", default=[], metavar="TEXT", help="omit implementations with this in their label"
    )
    parser.add_argument("--busy", action="store_true", help="occupy one core with another process (Linux)")
    parser.add_argument(
        "--llama-cpp",
        nargs=4,
        type=Path,
        metavar=("CAPTIONER", "CLI", "MODEL", "MMPROJ"),
        help="compare a captioner with llama-mtmd-cli on its two GGUF files",
    )
    arguments = parser.parse_args()
    if arguments.avx2:
        os.environ.update(AVX2_ENVIRONMENT)

    name_prefixes = tuple(arguments.names or [""])
    with (
        create_temporary_data(arguments.size, arguments.photos, arguments.images) as data,
        occupy_one_core() if arguments.busy else nullcontext(),
    ):
        benchmarks = list_library_benchmarks(data)
        if any("command".startswith(prefix) or prefix.startswith("command") for prefix in name_prefixes):
            benchmarks += list_command_benchmarks(data)
        if arguments.llama_cpp:
            captioner, *llama_cpp_paths = arguments.llama_cpp
            benchmarks += list_llama_cpp_benchmarks(data, captioner, llama_cpp_paths)
        print(TABLE_HEADER)
        for benchmark in benchmarks:
            if benchmark.name.startswith(name_prefixes):
                run_benchmark(benchmark.exclude_implementations(arguments.skip), arguments.rounds)


if __name__ == "__main__":
    main()
