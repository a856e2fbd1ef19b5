"""Multi-process and multi-node runs, and an S3 remote, all on the loopback interface."""

import os
import signal
import socket
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest

from tests.project import Project, parse_embedded_image_count, parse_executed_stages, wait_for_output

pytestmark = pytest.mark.slow
# 48 captions in batches of 47: the last batch is empty on one of the two processes.
DETERMINISTIC_PARAMS = {"train.dropout": 0, "train.precision": "float32", "train.batch": 47}
SINGLE_NODE_LAUNCHER = "torchrun --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
MULTI_NODE_LAUNCHER = "torchrun --nnodes 2 --node-rank {node} --master-addr 127.0.0.1 --master-port {port}"


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def build_launch_environment(launcher):
    loopback_interface = "lo0" if sys.platform == "darwin" else "lo"
    return os.environ | {
        "GUIDECAP_LAUNCH": launcher,
        "GLOO_SOCKET_IFNAME": loopback_interface,
        "OMP_NUM_THREADS": "1",
    }


def start_node(project, node_rank, port):
    environment = build_launch_environment(MULTI_NODE_LAUNCHER.format(node=node_rank, port=port))
    return project.start_process("repro", "train", env=environment)


@pytest.fixture(scope="module")
def single_process_project(trained_project, tmp_path_factory):
    project = trained_project.copy_to(tmp_path_factory.mktemp("single-process") / "project")
    project.set_params(DETERMINISTIC_PARAMS)
    project.run_dvc("repro", "train")
    return project


def copy_without_outputs(single_process_project, directory):
    project = single_process_project.copy_to(directory)
    project.run_command("rm", "-r", ".store", ".dvc/cache", "data/out/features.h5", "data/out/trained")
    return project


def read_curves(project):
    return np.loadtxt(project / "data/out/trained/curves.csv", delimiter=",", skiprows=1)


def assert_same_results(project, single_process_project):
    expected_features = (single_process_project / "data/out/features.h5").read_bytes()
    assert (project / "data/out/features.h5").read_bytes() == expected_features
    np.testing.assert_allclose(read_curves(project), read_curves(single_process_project), atol=2e-4)


def test_two_processes_match_single_process(single_process_project, tmp_path):
    project = copy_without_outputs(single_process_project, tmp_path / "project")
    environment = build_launch_environment(SINGLE_NODE_LAUNCHER.format(port=find_free_port()))
    output = project.run_dvc("repro", "train", env=environment)
    assert parse_embedded_image_count(output) == 40
    assert_same_results(project, single_process_project)


def test_two_nodes_each_match_single_process(single_process_project, tmp_path):
    first_node = copy_without_outputs(single_process_project, tmp_path / "node-0")
    second_node = copy_without_outputs(single_process_project, tmp_path / "node-1")
    port = find_free_port()
    with start_node(second_node, node_rank=1, port=port) as second_process:
        environment = build_launch_environment(MULTI_NODE_LAUNCHER.format(node=0, port=port))
        first_node.run_dvc("repro", "train", env=environment, timeout=300)
        output = second_process.communicate(timeout=60)[0]
    assert second_process.returncode == 0, output
    for project in first_node, second_node:
        assert_same_results(project, single_process_project)


def test_nodes_with_different_inputs_are_rejected(single_process_project, tmp_path):
    first_node = single_process_project.copy_to(tmp_path / "node-0")
    second_node = single_process_project.copy_to(tmp_path / "node-1")
    port = find_free_port()
    first_node.set_params({"train.seed": 1})
    second_node.set_params({"train.seed": 2})
    with (
        start_node(first_node, node_rank=0, port=port) as first_process,
        start_node(second_node, node_rank=1, port=port) as second_process,
    ):
        for process in first_process, second_process:
            output = process.communicate(timeout=200)[0]
            assert process.returncode, output
            assert "The machines differ in the inputs of this stage" in output, output


def test_killed_rank_fails_both_nodes_and_rerun_resumes(single_process_project, tmp_path):
    first_node = single_process_project.copy_to(tmp_path / "node-0")
    second_node = single_process_project.copy_to(tmp_path / "node-1")
    port = find_free_port()
    for project in first_node, second_node:
        project.set_params({"train.epochs": 100, "train.patience": 100})
    for attempt in "killed", "resumed":
        with (
            start_node(first_node, node_rank=0, port=port) as first_process,
            start_node(second_node, node_rank=1, port=port) as second_process,
        ):
            if attempt == "killed":
                wait_for_output(second_process, "epoch 3/100")
                os.kill(psutil.Process(second_process.pid).children(recursive=True)[-1].pid, signal.SIGKILL)
            for process in first_process, second_process:
                output = process.communicate(timeout=200)[0]
                assert (process.returncode == 0) == (attempt == "resumed"), output
                assert ("failed under torchrun" if attempt == "killed" else "Resuming after epoch") in output
    assert (first_node / "dvc.lock").read_bytes() == (second_node / "dvc.lock").read_bytes()


@pytest.fixture
def s3_endpoint_url(monkeypatch):
    """The URL of a local mock S3 server with a bucket named `runs`."""
    from s3fs import S3FileSystem

    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "test")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "test")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    port = find_free_port()
    command = [sys.executable, "-m", "moto.server", "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            for _ in range(300):
                with socket.socket() as client:
                    if not client.connect_ex(("127.0.0.1", port)):
                        break
                time.sleep(0.1)
            S3FileSystem(endpoint_url=f"http://127.0.0.1:{port}").mkdir("runs")
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


def test_second_clone_restores_experiment_stages_from_s3(project, s3_endpoint_url, tmp_path):
    project.run_dvc("remote", "add", "--default", "shared", "s3://runs/guidecap")
    project.run_dvc("remote", "modify", "shared", "endpointurl", s3_endpoint_url)
    project.commit_all()
    project.run_dvc("push", "--run-cache")
    project.run_command("git", "clone", "--quiet", ".", str(tmp_path / "clone"))
    assert "train" in parse_executed_stages(project.run_dvc("exp", "run", "-S", "decoder=lstm", "score"))
    project.run_dvc("push", "--run-cache")

    clone = Project(tmp_path / "clone")
    clone.run_dvc("pull", "--run-cache")
    clone.set_params({"decoder": "lstm"})
    executed_stages = parse_executed_stages(clone.run_dvc("repro", "--pull", "score"))
    assert executed_stages <= {"score"}  # only git transfers its metrics
    for output_path in "data/out/model/model.safetensors", "metrics/scores.json":
        assert (clone / output_path).read_bytes() == (project / output_path).read_bytes()
