"""Run the code blocks of the manual."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from guidecap import Captioner, UserError
from guidecap.base.files import parse_yaml
from guidecap.cli.project import init_project
from tests.defaults import REPOSITORY_ROOT
from tests.project import PROJECT_FILES, TINY_PARAMS, Project

pytestmark = pytest.mark.slow


def read_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (REPOSITORY_ROOT / page).read_text(), re.DOTALL)


def test_documented_gru_trains_and_its_copy_loads_only_with_trust_code(run_guidecap, monkeypatch):
    init_project(Path("p"))
    project = Project(Path("p").resolve())
    (project / "decoders/gru.py").write_text(read_code_blocks("docs/decoders.md", "python")[0])
    block = parse_yaml(read_code_blocks("docs/decoders.md", "yaml")[0], "docs/decoders.md")["gru"]
    project.add_tiny_dataset()
    project.set_params({"decoders.gru": block | {"hidden": 16}})
    project.run_command("bash", "-e", "-c", read_code_blocks("docs/decoders.md", "sh")[0])
    assert "up to date" in project.run_dvc("status")
    image_path = project / "photos/1.png"
    (caption,) = Captioner.load(project / "data/captioner").caption(image_path)
    assert "green" in caption

    copy_directory = shutil.copytree(project / "data/captioner", Path("captioner-copy"))
    with pytest.raises(UserError, match=r'the decoder "gru".*--trust-code'):
        Captioner.load(copy_directory)
    assert caption in run_guidecap("caption", image_path, "--model", copy_directory, "--trust-code")[1]
    with pytest.raises(UserError, match="--trust-code"):  # a copy of the whole project is untrusted too
        Captioner.load(project.copy_to(Path("project-copy")) / "data/captioner")

    project.append_text("decoders/gru.py")
    with pytest.raises(UserError, match="the code has changed since train ran"):
        Captioner.load(project / "data/captioner")


def test_readme_commands_run_in_clone_with_lock_from_another_machine():
    """HEAD has the real dvc.lock, whose outputs are missing and which a tiny backbone cannot match."""
    clone = Project(Path("clone").resolve())
    for relative_path in *PROJECT_FILES, "data/demo", "metrics", "dvc.lock":
        clone.copy_from(REPOSITORY_ROOT, relative_path)
    scenes = (clone / "data/demo/scenes.yaml").read_text()
    (clone / "data/demo/scenes.yaml").write_text(re.sub(r"scenes: \d+", "scenes: 60", scenes))
    clone.set_params(TINY_PARAMS | {"dataset.path": "data/demo", "train.epochs": 2})
    for command in "init", "add --all", "-c user.name=author -c user.email=a@example.invalid commit -m lock":
        clone.run_command("git", *command.split())
    (clone / ".venv").symlink_to(sys.prefix)
    (clone / ".git/info/exclude").write_text(".venv\n")

    make_commands, usage_commands = read_code_blocks("README.md", "sh")[:2]
    assert make_commands.startswith("make repro")
    clone.run_command("make", "repro", "INSTALLED=", f"BIN={Path(sys.executable).parent}")
    output = clone.run_command("bash", "-e", "-c", usage_commands, env=os.environ | {"OMP_NUM_THREADS": "1"})
    assert "decoder: ret-glstm -> emb-glstm" in output
    assert ".png\t" in output

    output = clone.run_command(
        "guidecap", "compare", "HEAD", "workspace", "--allow-stale", expect_success=False
    )
    assert "on this machine" in output
    assert len(output.splitlines()) == 1


@pytest.mark.parametrize("version", ["3, 9", "3, 15"])
def test_make_rejects_unsupported_python_and_retry_finds_required_version(version):
    clone = Project(Path().resolve())
    for relative_path in "Makefile", "pyproject.toml", "constraints.txt", ".python-version":
        clone.copy_from(REPOSITORY_ROOT, relative_path)
    other_python = Path(".venv/bin/python")
    other_python.parent.mkdir(parents=True)
    other_python.write_text(
        f'#!/bin/sh\nexec {sys.executable} -c "import sys; sys.version_info = {version}; $2"\n'
    )
    other_python.chmod(0o755)
    output = clone.run_command("make", "install", f"PYTHON={other_python.resolve()}", expect_success=False)
    assert "needs Python 3.14. Install it with" in output.splitlines()[0]

    Path("bin").mkdir()
    shutil.copy(other_python, "bin/python3")
    Path("bin/python3.14").symlink_to(Path(sys.executable).resolve())
    search_path = os.pathsep.join([str(Path("bin").resolve()), os.defpath])
    output = clone.run_command(
        shutil.which("make"), "install", env={"PATH": search_path, "PIP_NO_INDEX": "1"}, expect_success=False
    )
    assert "uv" in output  # the environment exists, and the first package was requested
    assert clone.run_command(".venv/bin/python", "--version").startswith("Python 3.14.")
