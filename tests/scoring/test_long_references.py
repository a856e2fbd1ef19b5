"""With long references, CIDEr's length penalty must not decide the ranking."""

import json
import random
import re

import pytest

from guidecap.cli.summary import print_json, print_summary
from guidecap.evaluation.comparison import Comparison, RankedRun
from guidecap.evaluation.comparison_page import render_comparison_page
from guidecap.scoring.cider import SIGMA, Cider, select_reward_sigma
from guidecap.scoring.ranking_metric import select_ranking_metric
from guidecap.scoring.statistics import ScoredImage, score_images

IMAGE_COUNT = 12


@pytest.fixture(scope="module")
def references():
    generator = random.Random(0)
    vocabulary = [f"word{index}" for index in range(400)]
    return [generator.choices(vocabulary, k=150) for _ in range(IMAGE_COUNT)]


@pytest.fixture(scope="module")
def runs(references):
    texts = {index: [" ".join(words)] for index, words in enumerate(references)}
    wrong_captions = {index: texts[(index + 1) % IMAGE_COUNT][0] for index in texts}
    prefix_captions = {index: " ".join(words[:112]) for index, words in enumerate(references)}
    return [
        RankedRun("wrong", score_images(wrong_captions, texts)),
        RankedRun("prefix", score_images(prefix_captions, texts)),
    ]


def build_comparison(runs, is_leaderboard):
    return Comparison(runs, "val images", [""] * IMAGE_COUNT, [], is_leaderboard=is_leaderboard)


def test_correct_prefix_outranks_wrong_reference_in_every_output(runs, capsys):
    comparison = build_comparison(runs, is_leaderboard=True)
    print_json(comparison)
    summary = json.loads(capsys.readouterr().out)
    wrong_run, prefix_run = summary["runs"]
    assert prefix_run["scores"]["cider"] < wrong_run["scores"]["cider"]
    assert (summary["ranking_metric"], prefix_run["rank"]) == ("rouge_l", 1)
    assert wrong_run["rouge_l_from_best"]["high"] < 0

    print_summary(comparison)
    output = capsys.readouterr().out
    assert output.startswith("Ranked by ROUGE-L")
    assert re.search(r"1 prefix .* best\n2 wrong .* worse\n", output)
    assert "best first by ROUGE-L" in render_comparison_page(comparison, []).decode()


def test_pair_lists_gains_by_rouge_l(runs, capsys):
    comparison = build_comparison(runs, is_leaderboard=False)
    print_summary(comparison, example_count=1)
    output = capsys.readouterr().out
    assert "Gained most, by ROUGE-L" in output
    assert "Lost most" not in output
    page = render_comparison_page(comparison, []).decode()
    assert f"by ROUGE-L, B gains on {IMAGE_COUNT}" in page
    assert 'data-metric="ROUGE-L"' in page


@pytest.mark.parametrize(
    ("references", "expected"),
    [
        (["word " * 30], "cider"),
        (["word " * 31], "rouge_l"),
        (["word " * 150, *["a dog"] * 3], "cider"),
        (["word " * 150, *["a dog"] * 2], "rouge_l"),
        (["狗" * 60], "rouge_l"),
    ],
    ids=["at limit", "above limit", "quarter long", "third long", "no spaces"],
)
def test_ranking_metric_depends_only_on_references(references, expected):
    for caption in "", "word " * 200:
        assert select_ranking_metric([ScoredImage(0, caption, references, 0, 0, [], [])]) == expected


def test_reward_prefers_correct_prefix_to_wrong_reference(references):
    cider = Cider([[words] for words in references], select_reward_sigma([*map(len, references)]))
    prefix_reward, wrong_reward = cider.score_captions([references[0][:112], references[1]], [references[0]])
    assert prefix_reward > 10 * wrong_reward
    assert select_reward_sigma([8, 12, 25]) == SIGMA
