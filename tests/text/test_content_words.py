from typing import get_args

import pytest

from guidecap.text.content_words import extract_content_stems
from guidecap.text.params import Language


@pytest.mark.parametrize(
    ("text", "language", "expected_stems"),
    [
        ("Two batteries are on top of the girl's desk.", "english", "two batteri top girl desk"),
        ("Zwei Hunde laufen auf der Wiese", "german", "zwei hund lauf wies"),
        ("L'enfant joue avec les chiens", "french", "enfant jou chien"),
        ("Собаки на траве", "russian", "собак трав"),
        ("一只狗在草地上", "english", "狗 草 地 上"),
        ("犬がボールを見る", "english", "犬 ボール 見"),
        ("แมวดำ", "english", "แม มว วด ดำ"),
        ("USB线", "english", "usb 线"),
        ("... the", "english", ""),
    ],
)
def test_content_stems(text, language, expected_stems):
    assert extract_content_stems(text, language) == expected_stems.split()


@pytest.mark.parametrize("language", get_args(Language))
def test_every_language_has_a_stemmer_and_function_words(language):
    assert extract_content_stems("747", language) == ["747"]
