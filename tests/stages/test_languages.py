"""With the default training settings, a model reproduces the captions of a tiny dataset exactly."""

import pytest

from guidecap.base.files import read_json
from tests.project import COLORS, SHAPES

LONG_TEMPLATE = (
    "In the middle of a pale, almost empty page there's a {color} {shape}, drawn with a steady hand; "
    "it doesn't touch the edges of the page, and nothing else (no text, no shadow, no frame) is to be seen "
    "near it, so the eye goes straight to the figure and stays on its flat, even surface."
)
LANGUAGES = {
    "French": (
        "L'élève a dessiné {shape} « {color} », n'est-ce pas ?",
        "rouge vert bleu jaune",
        "l’ovale un carré",
    ),
    "Japanese": ("白い背景に{color}{shape}が描かれています。", "赤い 緑色の 青い 黄色い", "楕円 四角形"),
    "Burmese": ("{color}{shape}တစ်ခုရှိသည်။", "အနီ အစိမ်း အပြာ အဝါ", "စက်ဝိုင်း စတုရန်း"),
    "long": (LONG_TEMPLATE, " ".join(COLORS), " ".join(SHAPES)),
}


@pytest.mark.slow
@pytest.mark.parametrize("language", LANGUAGES)
def test_captions_are_reproduced_exactly_and_score_100(project, language):
    template, colors, shapes = LANGUAGES[language]
    references = {
        f"{index}.png": template.format(
            color=colors.split()[index % 4], shape=shapes.split(" ", 1)[index // 4 % 2]
        )
        for index in range(40)
    }
    header, *rows = project.read_captions()
    project.write_captions([header, *([name, split, references[name]] for name, split, _ in rows[::2])])
    defaults = dict.fromkeys(["train.epochs", "train.batch", "train.lr"])
    project.set_params(defaults | {"decoders.ret-glstm.hidden": 128, "cca.dim": 200, "decode.beam": 10})
    project.run_dvc("repro", "score")

    results = read_json(project / "data/out/captions/test.json")
    assert [result["caption"] for result in results] == [references[result["image_id"]] for result in results]
    scores = read_json(project / "metrics/scores.json")["test"]
    assert [scores[name] for name in ("bleu4", "meteor", "rouge_l")] == pytest.approx([100] * 3, abs=0.01)
    signature = read_json(project / "data/out/scores/intervals.json")["signature"]["test"]
    assert ("tok:unicode" in signature) == (language in ("Japanese", "Burmese"))
