"""Compare with the official Java tools, which pycocoevalcap ships."""

import random
import shutil

import pytest
from pycocoevalcap.meteor.meteor import Meteor
from pycocoevalcap.tokenizer.ptbtokenizer import PTBTokenizer

from benchmarks.scoring_peer import compute_official_scores
from guidecap.scoring.meteor.metric import compute_meteor
from guidecap.scoring.ptb import tokenize_ptb
from guidecap.scoring.statistics import compute_corpus_scores, score_images
from tests.scoring.factories import build_official_inputs

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("java"), reason="the oracle needs Java")]

EDGE_CASE_WORDS = """
    heron Kite it's can't cannot dogs' o'clock ma'am rock'n'roll '80s y'all black/white w/ b&w AT&T &amp;
    3.5 1,200 9:45 2nd 3-D 1/2 ½ $4 £9 7% #2 @home St. Dr. etc. U.S. p.m. No. Wash. B. e-mail x-ray café
    собака 😀 <b> :) www.example.com me@example.com photo.jpg 555-010-0199 &quot; C++ * _
""".split()  # noqa: SIM905 - a list literal would take one line per word
SEPARATORS = [*[" "] * 12, ", ", ". ", *".,;:!?'\"()-/&’“”", "...", " -- ", "'s "]


def generate_edge_case_text(rng):
    return "".join(rng.choice(EDGE_CASE_WORDS) + rng.choice(SEPARATORS) for _ in range(rng.randint(1, 4)))


@pytest.fixture(scope="module")
def edge_case_corpus(corpus_factory):
    captions, references = corpus_factory(400)
    rng = random.Random(1)
    for image_id in range(150):
        shared_text = generate_edge_case_text(rng)
        captions[image_id] += f" {shared_text} too"
        references[image_id] = [
            f"{text} {rng.choice([shared_text, generate_edge_case_text(rng)])} too"
            for text in references[image_id]
        ]
    captions |= {397: "", 398: "...", 399: references[399][0]}
    return captions, references


def test_tokens_match_official_tokenizer():
    rng = random.Random(0)
    texts = [f"A {generate_edge_case_text(rng)}" for _ in range(5000)]
    expected = PTBTokenizer().tokenize({0: [{"caption": text} for text in [*texts, "A last line"]]})[0]
    assert [" ".join(tokenize_ptb(text)) for text in texts] == expected[:-1]


def test_per_image_meteor_matches_official_scorer(edge_case_corpus):
    _, expected = Meteor().compute_score(*build_official_inputs(*edge_case_corpus))
    actual = [compute_meteor(image.meteor_counts) for image in score_images(*edge_case_corpus)]
    assert actual == pytest.approx(expected, abs=1e-9)


def test_corpus_scores_match_official_scorers(edge_case_corpus):
    captions, references = edge_case_corpus
    expected = compute_official_scores(
        [{"image_id": image_id, "caption": text} for image_id, text in captions.items()],
        [{"image_id": image_id, "caption": text} for image_id, texts in references.items() for text in texts],
    )
    scores = compute_corpus_scores(score_images(captions, references))
    del scores["keyword_f1"]  # coco-caption has no such metric
    assert scores == pytest.approx(expected, abs=1e-3)
