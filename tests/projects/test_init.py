"""`guidecap init`, and the wheel that contains the project template."""

import operator
import re
import shutil
import subprocess
import sys
import tarfile
import zipfile
from importlib.metadata import version
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from guidecap.base.errors import UserError
from guidecap.cli.project import init_project
from guidecap.datasets.params import DatasetParams
from guidecap.projects.initial_params import select_initial_params
from tests.datasets.conftest import DEFAULT_PARAMS
from tests.defaults import REPOSITORY_ROOT
from tests.project import Project


def run_command(*command, cwd="."):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def list_committed_files(directory, commit="HEAD"):
    return set(run_command("git", "ls-tree", "-r", "--name-only", commit, cwd=directory).split("\n"))


def test_init_commits_all_project_files_without_git_identity(capsys):
    init_project(Path("new/my p"))
    stdout, stderr = capsys.readouterr()
    assert "cd 'new/my p' && dvc repro" in stdout
    assert "git has no user.name" in stderr
    files = list_committed_files("new/my p")
    assert {"dvc.yaml", ".dvc/config", ".gitignore", "guidecap.json", "data/demo/scenes.yaml"} <= files
    assert not [file for file in files if file.endswith(".py")]
    assert run_command("git", "status", "--short", "--ignored", cwd="new/my p") == ""
    assert run_command("dvc", "config", "core.analytics", cwd="new/my p") == "false"


def test_init_uses_existing_identity_and_preserves_existing_repositories():
    Path("gitconfig").write_text("[user]\nname = Test\nemail = test@example.com\n")
    for repository in ".", "existing":
        run_command("git", "init", repository)
        Path(repository, "staged.txt").touch()
        run_command("git", "add", "staged.txt", cwd=repository)
    init_project(Path("inner"))
    init_project(Path("existing"))
    for project in "inner", "existing":
        assert run_command("git", "log", "--format=%an", cwd=project) == "Test"
        assert "[user]" not in Path(project, ".git/config").read_text()
    assert run_command("git", "ls-files") == "staged.txt"
    assert run_command("git", "status", "--short", cwd="existing") == "A  staged.txt"


def test_init_can_be_repeated_after_a_failed_commit():
    run_command("git", "init", "p")
    Path("p/.git/index.lock").touch()
    with pytest.raises(UserError, match="git add"):
        init_project(Path("p"))
    Path("p/.git/index.lock").unlink()
    Path("p/dvc.yaml").unlink()  # as if it had not been written yet
    init_project(Path("p"))
    assert {"dvc.yaml", "params.yaml"} <= list_committed_files("p")
    with pytest.raises(UserError, match="Nothing was written"):
        init_project(Path("p"))


@pytest.mark.parametrize("source", ["config", "environment"])
def test_init_overrides_default_git_formats(source, monkeypatch):
    if source == "config":
        Path("gitconfig").write_text("[init]\ndefaultObjectFormat = sha256\ndefaultRefFormat = reftable\n")
    else:
        monkeypatch.setenv("GIT_DEFAULT_HASH", "sha256")
        monkeypatch.setenv("GIT_DEFAULT_REF_FORMAT", "reftable")
    init_project(Path("p"))
    assert len(run_command("git", "rev-parse", "HEAD", cwd="p")) == 40
    assert not Path("p/.git/reftable").exists()


@pytest.mark.parametrize("setting", ["objectFormat=sha256", "refStorage=reftable"])
def test_repository_in_unsupported_format_is_rejected_before_any_write(setting):
    run_command("git", "init", "p")
    with Path("p/.git/config").open("a") as stream:
        stream.write(f"[core]\nrepositoryformatversion = 1\n[extensions]\n{setting}\n")
    with pytest.raises(UserError, match=setting):
        init_project(Path("p"))
    assert [path.name for path in Path("p").iterdir()] == [".git"]


def test_conflicting_paths_are_listed_before_any_write():
    Path("p").mkdir()
    Path("p/params.yaml").write_text("user content")
    Path("p/decoders").write_text("a file at the path of a directory")
    Path("p/dvc.yaml").symlink_to("missing")
    with pytest.raises(UserError, match=r"exist: p/decoders, p/dvc\.yaml, p/params\.yaml\. "):
        init_project(Path("p"))
    assert sorted(path.name for path in Path("p").iterdir()) == ["decoders", "dvc.yaml", "params.yaml"]
    assert Path("p/params.yaml").read_text() == "user content"


@pytest.mark.parametrize(
    "output_path",
    ["data/out", "data/captioner", "data/report.html", "metrics/scores.json", "metrics/curves.csv"],
)
def test_existing_pipeline_output_is_a_conflict(output_path):
    Path("p", output_path).mkdir(parents=True)
    with pytest.raises(UserError, match=f"exist: p/{output_path}\\. "):
        init_project(Path("p"))


@pytest.mark.parametrize("name", ["${a}", "{a}"])
def test_project_directory_with_braces_is_rejected(name):
    with pytest.raises(UserError, match="Rename"):
        init_project(Path(name, "p"))
    init_project(Path("p"))
    output = Project(Path("p").rename(name)).run_dvc("repro", expect_success=False)
    assert "Rename" in output
    assert "Traceback" not in output


@pytest.mark.parametrize(
    ("dataset_path", "expected_message"),
    [("absent", "not a directory"), (".", "outputs"), ("${a}", "Rename")],
)
def test_invalid_dataset_directory_is_rejected(dataset_path, expected_message):
    Path("${a}").mkdir()
    with pytest.raises(UserError, match=expected_message):
        init_project(Path("p"), Path(dataset_path))
    assert not Path("p").exists()


@pytest.mark.parametrize("dataset_path", ["café: #1", "p/[raw] photos"])
def test_dataset_path_is_absolute_and_dataset_is_not_committed(dataset_path):
    Path(dataset_path).mkdir(parents=True)
    Path(dataset_path, "dog.jpg").touch()
    init_project(Path("p"), Path(dataset_path))
    assert YAML().load(Path("p/params.yaml"))["dataset"]["path"] == str(Path(dataset_path).resolve())
    template_lines = (REPOSITORY_ROOT / "params.yaml").read_text().split("\n")
    project_lines = Path("p/params.yaml").read_text().split("\n")
    assert sum(map(operator.ne, template_lines, project_lines, strict=True)) == 2  # dataset.path and decoder
    assert run_command("git", "status", "--short", cwd="p") == ""
    assert not any("dog.jpg" in file for file in list_committed_files("p"))


@pytest.mark.parametrize(
    ("image_count", "captioned_count", "expected_decoder"),
    [(0, 0, "ret-glstm"), (2100, 300, "smolvlm"), (2000, 2000, "ret-glstm")],
)
def test_small_dataset_selects_pretrained_decoder_with_explanation(
    image_count, captioned_count, expected_decoder, capsys
):
    Path("photos/inner").mkdir(parents=True)
    for index in range(image_count):
        Path(f"photos/inner/{index}.JPG").touch()
    for index in range(captioned_count):
        Path(f"photos/inner/{index}.txt").write_text("A dog.")
    init_project(Path("p"), Path("photos"))
    assert YAML().load(Path("p/params.yaml"))["decoder"] == expected_decoder
    explanation = re.search(r"300 images are too few.*roughly \d+ minutes", capsys.readouterr().out)
    assert bool(explanation) == (expected_decoder == "smolvlm")


@pytest.mark.parametrize("checkpoint", ["owner/name@v1", "my model"])
def test_checkpoint_selects_huggingface_decoder(checkpoint, capsys):
    for file in "photos/dog.jpg", "my model/config.json", "my model/model.safetensors":
        Path(file).parent.mkdir(exist_ok=True)
        Path(file).write_text("{}")
    init_project(Path("p"), Path("photos"), checkpoint)
    values = YAML().load(Path("p/params.yaml"))
    expected_checkpoint = checkpoint if "@" in checkpoint else str(Path(checkpoint).resolve())
    assert values["decoder"] == "huggingface"
    assert values["decoders"]["huggingface"]["checkpoint"] == expected_checkpoint
    assert "smolvlm" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("checkpoint", "expected_message"),
    [
        ("llava", "Write owner/name"),
        ("", "Write owner/name"),
        ("./absent", "not exist"),
        (".", "config.json"),
    ],
)
def test_invalid_checkpoint_is_rejected(checkpoint, expected_message):
    with pytest.raises(UserError, match=expected_message):
        init_project(Path("p"), None, checkpoint)
    assert not Path("p").exists()


@pytest.mark.parametrize(("image_count", "captioned_count"), [(2100, 0), (10, 3)])
def test_dataset_with_too_few_captions_starts_with_review(image_count, captioned_count, capsys):
    Path("photos").mkdir()
    for index in range(image_count):
        Path(f"photos/{index}.jpg").touch()
    for index in range(captioned_count):
        Path(f"photos/{index}.txt").write_text("A dog.")
    init_project(Path("p"), Path("photos"))
    assert YAML().load(Path("p/params.yaml"))["decoder"] == "smolvlm"
    stdout = capsys.readouterr().out
    assert f"{captioned_count} of the {image_count:,} images have captions, and training needs 4" in stdout
    assert "cd p && guidecap review" in stdout


@pytest.mark.parametrize(
    ("caption", "expected_language"),
    [
        ("A dog runs in a field.", "english"),
        ("Puma men black running shoes", "english"),
        ("Café de la Paix in the rain", "english"),
        ("Shirt, blue, size S, L", "english"),
        ("草の上を走る犬", "english"),
        ("كلب يركض في الحقل", "arabic"),
        ("Собака бежит по полю.", "russian"),
        ("Ein Hund läuft auf der Wiese.", "german"),
        ("Un chien court dans le champ.", "french"),
        ("Un perro corre en el campo con una pelota.", "spanish"),
    ],
)
def test_language_is_selected_from_captions(caption, expected_language):
    Path("photos").mkdir()
    for index in range(10):
        Path(f"photos/{index}.jpg").touch()
        Path(f"photos/{index}.txt").write_text(caption)
    overrides = select_initial_params(DatasetParams(**DEFAULT_PARAMS | {"path": "photos"})).overrides
    assert overrides.get("bow.language", "english") == expected_language


@pytest.mark.slow
@pytest.mark.parametrize("dataset_path", ["photos", "p/photos"])
def test_temporary_experiment_reads_dataset_without_committing_it(dataset_path):
    from PIL import Image

    Path(dataset_path).mkdir(parents=True)
    for index in range(6):
        Image.new("RGB", (40, 40), (40 * index, 0, 0)).save(f"{dataset_path}/shade{index}.png")
        Path(f"{dataset_path}/shade{index}.txt").write_text("a shade of red")
    init_project(Path("p"), Path(dataset_path))
    run_command("dvc", "exp", "run", "--temp", "-S", "dataset.seed=1", "dataset", cwd="p")
    experiment = run_command("git", "for-each-ref", "--format=%(objectname)", "refs/exps", cwd="p").split()[0]
    assert '"photos"' in run_command("git", "show", f"{experiment}:metrics/dataset.json", cwd="p")
    assert not any("shade" in file for file in list_committed_files("p", experiment))


def test_wheel_built_from_sdist_has_one_package_and_creates_same_project(tmp_path, monkeypatch):
    pytest.importorskip("hatchling")
    build_command = sys.executable, "-m", "hatchling", "build", "--directory", str(tmp_path), "--target"
    run_command(*build_command, "sdist", cwd=REPOSITORY_ROOT)
    with tarfile.open(next(tmp_path.glob("*.tar.gz"))) as sdist:
        sdist.extraction_filter = getattr(tarfile, "data_filter", None)
        sdist.extractall("source")
    run_command(*build_command, "wheel", cwd=next(Path("source").iterdir()))
    shutil.rmtree("source")
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall("site")
    assert [path.name for path in Path("site").iterdir() if path.suffix != ".dist-info"] == ["guidecap"]

    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    bundle_directory = run_command(
        sys.executable, "-c", "from guidecap.base import paths; print(paths.BUNDLE)"
    )
    assert bundle_directory == str(tmp_path / "site/guidecap/bundle")
    assert run_command(sys.executable, "-m", "guidecap", "--version") == f"guidecap {version('guidecap')}"
    run_command(sys.executable, "-m", "guidecap", "init", "p")
    init_project(Path("q"))
    tree_ids = {run_command("git", "rev-parse", "HEAD^{tree}", cwd=project) for project in "pq"}
    assert len(tree_ids) == 1
    for file_name in "pipeline.py", "stages.py", "ruamel.py", "pyarrow.py":  # none may shadow a library
        Path("p", file_name).write_text("raise SystemExit('the wrong module')")
    run_command("dvc", "repro", "dataset", cwd="p")
