"""Tokenizer selection and scoring for non-Latin scripts."""

import pytest

from guidecap.scoring.record import compute_signature
from guidecap.scoring.statistics import compute_corpus_scores, score_images
from guidecap.scoring.tokens import PTB, UNICODE, select_tokenizer_name
from guidecap.text.tokens import tokenize_terms


@pytest.mark.parametrize(
    ("text", "expected_name"),
    [
        ("A dog's ball.", PTB),
        ("Un chien près de l’eau.", PTB),
        ("Собака бежит по траве.", PTB),
        ("Một con chó chạy trên cỏ.", PTB),
        ("A shop whose old wooden sign says 犬 in red paint.", PTB),
        ("犬が走っている。", UNICODE),
        ("බල්ලා දුවනවා", UNICODE),
        ("كلب يركض", UNICODE),
    ],
)
def test_tokenizer_is_selected_by_reference_script(text, expected_name):
    assert select_tokenizer_name([[text]]) == expected_name
    assert f"|tok:{expected_name}|" in compute_signature(score_images({0: text}, {0: [text]}))


def test_unspaced_scripts_are_split_into_characters_with_combining_marks():
    assert tokenize_terms("iPhoneのケース、2個。") == ["iphone", "の", "ケ", "ー", "ス", "2", "個"]
    assert tokenize_terms("ကို ကော") == ["ကို", "ကော"]
    assert tokenize_terms("개가 달린다") == ["개가", "달린다"]


@pytest.mark.parametrize(("caption", "reference"), [("ကို", "ကော"), ("කිරි", "කුරු")])
def test_words_with_different_vowel_signs_do_not_match(caption, reference):
    assert set(compute_corpus_scores(score_images({0: caption}, {0: [reference]})).values()) == {0}


def test_unspaced_caption_gets_partial_credit():
    scores = compute_corpus_scores(score_images({0: "白い犬が走る。"}, {0: ["黒い犬が走る。"]}))
    assert scores["bleu1"] == pytest.approx(100 * 5 / 6, abs=0.001)
    assert scores["bleu4"] > 50
