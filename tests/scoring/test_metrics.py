"""Compare BLEU, ROUGE-L and CIDEr-D with pycocoevalcap, and METEOR with the paper's formula."""

import pytest
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider as OfficialCider
from pycocoevalcap.rouge.rouge import Rouge

from guidecap.scoring.cider import Cider
from guidecap.scoring.meteor.matches import MAX_OCCURRENCES, Matcher, Sentence
from guidecap.scoring.meteor.metric import compute_meteor, compute_meteor_counts
from guidecap.scoring.meteor.tables import open_index
from guidecap.scoring.meteor.thesaurus import Thesaurus
from guidecap.scoring.ptb import tokenize_ptb
from guidecap.scoring.statistics import compute_corpus_scores, score_images
from tests.scoring.factories import build_official_inputs


@pytest.fixture(scope="module")
def thesaurus():
    return Thesaurus(open_index())


@pytest.mark.parametrize("image_count", [1, 2, 60])
def test_bleu_rouge_and_cider_match_pycocoevalcap(corpus_factory, image_count):
    captions, references = corpus_factory(image_count)
    if image_count > 2:
        captions |= {0: "", 1: "dog", 2: "a dog " * 9, 3: "a man runs 1 1/2 miles"}
        references[3].append("A man ran 1 1/2 miles.")
    images = score_images(captions, references)
    scores = compute_corpus_scores(images)

    official_inputs = build_official_inputs(captions, references)
    official_bleu_scores, _ = Bleu(4).compute_score(*official_inputs, verbose=0)
    expected_bleu_scores = [100 * score for score in official_bleu_scores]
    assert [scores[f"bleu{order}"] for order in range(1, 5)] == pytest.approx(expected_bleu_scores, abs=1e-3)
    for metric, scorer in ("rouge_l", Rouge()), ("cider", OfficialCider()):
        corpus_score, image_scores = scorer.compute_score(*official_inputs)
        assert [getattr(image, metric) for image in images] == pytest.approx(100 * image_scores)
        assert scores[metric] == pytest.approx(100 * corpus_score, abs=1e-3)


def test_cider_scores_several_candidates_with_fixed_document_frequencies(corpus_factory):
    captions, references = corpus_factory(20)
    candidates = [captions[image_id] for image_id in range(3)]
    expected = []
    for candidate in candidates:
        official_inputs = build_official_inputs(dict.fromkeys(references, candidate), references)
        _, image_scores = OfficialCider().compute_score(*official_inputs)
        expected.append(image_scores[7])

    reference_tokens = [list(map(tokenize_ptb, texts)) for texts in references.values()]
    actual = Cider(reference_tokens).score_captions(map(tokenize_ptb, candidates), reference_tokens[7])
    assert actual == pytest.approx(expected)


def compute_expected_meteor(precision, recall, chunk_count, match_count):
    harmonic_mean = precision * recall / (0.85 * precision + 0.15 * recall)
    return harmonic_mean * (1 - 0.6 * (chunk_count / match_count) ** 0.2)


@pytest.mark.parametrize(
    ("caption", "reference", "expected"),
    [
        ("the otter dives", "the otter dives", 1),
        ("otter", "piano", 0),
        ("", "otter", 0),
        ("dives otter", "otter dives", compute_expected_meteor(1, 1, 2, 2)),
        ("the otter", "otter", compute_expected_meteor(0.75 / (0.25 + 0.75), 1, 1, 1)),  # function word
        ("zorbing otter", "zorbs otter", (0.6 + 1) / 2),  # stem
        ("aardvark otter", "anteater otter", (0.8 + 1) / 2),  # synonym
        ("next to", "alongside", 0.6),  # paraphrase
        ("sea-green otter", "sea green otter", 1),  # normalization
    ],
)
def test_meteor_matches_formula(thesaurus, caption, reference, expected):
    counts = compute_meteor_counts(caption.split(), [reference.split()], thesaurus)
    assert compute_meteor(counts) == pytest.approx(expected)


def test_meteor_uses_best_reference(thesaurus):
    counts = compute_meteor_counts(["otter"], [["piano"], ["otter"], ["an", "otter"]], thesaurus)
    assert compute_meteor(counts) == 1


def test_match_count_per_word_is_bounded_for_repetitive_caption(thesaurus):
    caption = Sentence(["otter"] * 300, thesaurus)
    reference = Sentence(["otter"] * 301, thesaurus)
    matches_by_position = Matcher(caption, thesaurus).find_matches(reference)
    assert set(map(len, matches_by_position)) == {MAX_OCCURRENCES}


def test_captions_with_separators_or_no_tokens_stay_aligned_with_images():
    texts = [
        "red\nfox",
        "blue\rjay",
        "grey\u2028seal",
        "owl ||| nest",
        "crème brûlée",
        "? ... !",
        "",
        "last one",
    ]
    captions = dict(enumerate(texts))
    images = score_images(captions, {image_id: [text] for image_id, text in captions.items()})
    assert [image.rouge_l for image in images] == pytest.approx([100] * 5 + [0, 0, 100])
    assert [compute_meteor(image.meteor_counts) for image in images] == pytest.approx([1] * 5 + [0, 0, 1])
