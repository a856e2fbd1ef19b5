"""`guidecap search`."""

import pytest

from tests.project import COLORS


@pytest.fixture
def run_search(run_guidecap, trained_project, monkeypatch):
    monkeypatch.chdir(trained_project / "photos")
    return lambda *arguments: run_guidecap("search", *arguments)


@pytest.mark.parametrize("query", [["green"], ["--image", "9.png"]])
def test_text_and_image_queries_find_the_same_color(run_search, query):
    exit_code, stdout, _ = run_search(*query, "--top", 2)
    rows = [line.split("\t") for line in stdout.splitlines()]
    assert exit_code == 0
    assert len(rows) == 2
    for _, image_path, caption in rows:
        image_index = int(image_path.removesuffix(".png"))
        assert COLORS[image_index % len(COLORS)] == "green"
        assert "green" in caption


def test_query_outside_the_vocabulary_is_rejected(run_search):
    exit_code, stdout, stderr = run_search("zebra")
    assert (exit_code, stdout) == (1, "")
    assert 'No word of "zebra"' in stderr


def test_missing_query_is_a_usage_error(run_search):
    exit_code, _, _ = run_search()
    assert exit_code == 2
