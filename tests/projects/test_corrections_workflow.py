"""Corrections under DVC's commands, in a project that starts without captions."""

from pathlib import Path

import pytest

from guidecap.base import paths
from guidecap.base.files import hash_file, read_json
from guidecap.cli.project import init_project
from guidecap.datasets.corrections import Correction, CorrectionLog, Update, read_corrections
from guidecap.runs.run import WORKSPACE, Run
from guidecap.runs.staleness import find_stale_reason
from tests.project import TINY_PARAMS, Project, draw_shape


@pytest.mark.slow
def test_experiments_use_corrections_and_lose_none():
    Path("photos").mkdir()
    updates = []
    for index in range(8):
        image_path = Path(f"photos/{index}.png")
        correction = Correction(
            text=draw_shape(image_path, index)[0], origin="accepted" if index < 2 else "written"
        )
        updates.append(Update(hash_file(image_path), image_path.name, 0, [correction]))
    init_project(Path("p"), Path("photos"))
    project = Project(Path("p").absolute())
    project.set_params({key: value for key, value in TINY_PARAMS.items() if key != "dataset.path"})
    output = project.run_dvc("repro", expect_success=False)
    assert "guidecap review" in output
    assert "Traceback" not in output

    log = CorrectionLog(project.directory)
    log.append(updates[:6])
    assert "is empty" not in project.run_dvc("exp", "run", "--name", "first")
    assert (project / paths.CAPTIONER).is_dir()
    log.append(updates[6:])
    stale_reason = find_stale_reason(Run(WORKSPACE, project.directory), "dataset")
    assert stale_reason == "corrections.jsonl has changed since dataset ran"
    project.run_dvc("exp", "run", "--temp", "--name", "second", "dataset")
    assert b'"written": 6' in Run("second", project.directory).read_file(paths.METRICS / "dataset.json")

    project.run_dvc("exp", "apply", "first")
    assert read_json(project / "metrics/dataset.json")["corrections"] == {"written": 4, "accepted": 2}
    assert CorrectionLog(project.directory).restored_count == 2
    assert len(read_corrections(project.directory)) == 8
