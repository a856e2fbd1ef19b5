"""The benchmarks, and the command that runs each of their implementations."""

import subprocess
import sys
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import NamedTuple, Self

from ruamel.yaml import YAML

from benchmarks.synthetic_data import BenchmarkData

GUIDECAP_COMMAND = [sys.executable, "-m", "guidecap"]
DVC_COMMAND = [sys.executable, "-m", "dvc"]
PRECISIONS = ["float32", "bfloat16"]
DECODER_NAMES = ["lstm", "emb-glstm", "ret-glstm", "img-glstm", "gated-rnn", "transformer"]


class Benchmark(NamedTuple):
    name: str
    unit: str  # of the rate; empty if only the duration is reported
    commands: dict[str, list[str]]  # by implementation; the first is guidecap's default

    def exclude_implementations(self, label_parts: Collection[str]) -> Self:
        """Return the benchmark without the implementations whose label contains one of `label_parts`."""
        commands = {
            label: command
            for label, command in self.commands.items()
            if not any(part in label for part in label_parts)
        }
        return self._replace(commands=commands)


def build_job_command(data: BenchmarkData, module_name: str, job_name: str, *arguments: str) -> list[str]:
    return [sys.executable, "-m", f"benchmarks.{module_name}", str(data.directory), job_name, *arguments]


def list_library_benchmarks(data: BenchmarkData) -> list[Benchmark]:
    guidecap_job = partial(build_job_command, data, "guidecap_jobs")
    baseline_job = partial(build_job_command, data, "baseline_jobs")
    smolvlm_job = partial(build_job_command, data, "smolvlm_guidecap_jobs")
    smolvlm_baseline_job = partial(build_job_command, data, "smolvlm_baseline_jobs")
    scoring_paths = [str(data.directory / "results.json"), str(data.directory / "references.json")]
    commands_by_benchmark = {
        ("bound", "GFLOP"): {
            f"matrix product, {precision}": guidecap_job("time_matrix_product", precision)
            for precision in ("auto", "float32")
        },
        ("features", "images"): {
            "guidecap": guidecap_job("time_features", "auto"),
            "guidecap, float32": guidecap_job("time_features", "float32"),
            "timm, float32, batch 32": baseline_job("time_features", "float32"),
            "timm, bfloat16, batch 32": baseline_job("time_features", "bfloat16"),
            "ONNX Runtime, float32, network only": baseline_job("time_onnx_features", "vgg"),
        },
        **{
            (f"vision encoders, {network_name}", "images"): {
                "guidecap": guidecap_job("time_vision_encoder", network_name, "auto"),
                "guidecap, float32": guidecap_job("time_vision_encoder", network_name, "float32"),
                "ONNX Runtime, float32, network only": baseline_job("time_onnx_features", network_name),
            }
            for network_name in ("siglip", "smolvlm")
        },
        ("training", "captions"): {
            "guidecap": guidecap_job("time_training", "lstm", "auto"),
            "guidecap, float32": guidecap_job("time_training", "lstm", "float32"),
            "plain loop, float32": baseline_job("time_training", "float32"),
            "plain loop, bfloat16 autocast": baseline_job("time_training", "bfloat16"),
        },
        ("search", "images"): {
            "guidecap": guidecap_job("time_search", "lstm"),
            "plain loop, one image at a time": baseline_job("time_search"),
        },
        ("decoders, training", "captions"): {
            name: guidecap_job("time_training", name, "auto") for name in DECODER_NAMES
        },
        ("decoders, search", "images"): {name: guidecap_job("time_search", name) for name in DECODER_NAMES},
        ("smolvlm, two epochs from image files", "images"): {
            "guidecap": smolvlm_job("time_training", "auto"),
            "guidecap, float32": smolvlm_job("time_training", "float32"),
            **{
                f"transformers and peft, {precision}": smolvlm_baseline_job("time_training", precision)
                for precision in PRECISIONS
            },
        },
        **{
            (f"smolvlm, search, {batching}", "images"): {
                "guidecap": smolvlm_job("time_search", batching),
                **{
                    f"transformers' generate, {precision}": smolvlm_baseline_job(
                        "time_search", batching, precision
                    )
                    for precision in PRECISIONS
                },
            }
            for batching in ("batched", "single")
        },
        ("cca", ""): {"guidecap": guidecap_job("time_cca"), "cca-zoo RidgeCCA": baseline_job("time_cca")},
        ("retrieval", "images"): {
            "guidecap": guidecap_job("time_retrieval"),
            "scikit-learn": baseline_job("time_retrieval"),
        },
        ("scoring", ""): {
            "guidecap score": [*GUIDECAP_COMMAND, "score", *scoring_paths, "--json"],
            "pycocoevalcap": [sys.executable, "-m", "benchmarks.scoring_peer", *scoring_paths],
        },
    }
    return [Benchmark(name, unit, commands) for (name, unit), commands in commands_by_benchmark.items()]


def list_command_benchmarks(data: BenchmarkData) -> list[Benchmark]:
    """Return benchmarks of whole processes, including startup, on the outputs of the last `dvc repro`."""
    if not Path("data/captioner").is_dir():
        print("Run `dvc repro` first to time the commands too.", file=sys.stderr)
        return []
    image_path = data.image_paths[0]
    minimal_project_directory = data.directory / "minimal-project"
    _create_minimal_project(minimal_project_directory)
    commands_by_benchmark = {
        "command, a directory": {
            "caption": [*GUIDECAP_COMMAND, "caption", str(image_path.parent)],
            "features only": build_job_command(data, "guidecap_jobs", "extract_all_features"),
        },
        "command, one image": {
            "caption": [*GUIDECAP_COMMAND, "caption", str(image_path)],
            "search --image": [*GUIDECAP_COMMAND, "search", "--image", str(image_path)],
            "import torch": [sys.executable, "-c", "import torch"],
        },
        "command, no torch": {
            "--help": [*GUIDECAP_COMMAND, "--help"],
            "search": [*GUIDECAP_COMMAND, "search", "a red dog in the snow"],
            "compare": [*GUIDECAP_COMMAND, "compare", "workspace", "workspace"],
        },
        "command, up to date": {
            "dvc repro": [*DVC_COMMAND, "repro"],
            "dvc repro, one stage": [*DVC_COMMAND, "--cd", str(minimal_project_directory), "repro"],
        },
    }
    return [Benchmark(name, "", commands) for name, commands in commands_by_benchmark.items()]


def list_llama_cpp_benchmarks(
    data: BenchmarkData, captioner: Path, llama_cpp_paths: list[Path]
) -> list[Benchmark]:
    """Return benchmarks of whole processes. llama.cpp searches greedily, and has no guide or reranker."""
    prompt = YAML().load(Path("params.yaml"))["decoders"]["smolvlm"]["prompt"]
    peer_command = [sys.executable, "-m", "benchmarks.llama_cpp_peer", *map(str, llama_cpp_paths), prompt]
    caption_command = [*GUIDECAP_COMMAND, "caption", "--model", str(captioner)]
    benchmarks = []
    for image_paths in data.image_paths[:1], data.select_image_paths(8):
        files = list(map(str, image_paths))
        commands = {
            "guidecap caption": [*caption_command, *files],
            "guidecap caption --beam 1": [*caption_command, "--beam", "1", *files],
            "llama-mtmd-cli": [*peer_command, *files],
        }
        benchmarks.append(Benchmark(f"llama.cpp, images: {len(files)}", "", commands))
    return benchmarks


def _create_minimal_project(directory: Path) -> None:
    """Create and run a DVC project with one stage, which depends on this project's dataset."""
    dataset_path = Path(YAML().load(Path("params.yaml"))["dataset"]["path"]).resolve()
    (directory / ".dvc").mkdir(parents=True)
    (directory / ".dvc/config").write_bytes(Path(".dvc/config").read_bytes())
    stage = {"cmd": "git --version", "deps": [str(dataset_path)]}
    YAML().dump({"stages": {"minimal": stage}}, directory / "dvc.yaml")
    for command in ["git", "init"], [*DVC_COMMAND, "repro"]:
        subprocess.run(command, cwd=directory, check=True, capture_output=True)
