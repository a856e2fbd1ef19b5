"""Score captions with pycocoevalcap and Java: `python benchmarks/scoring_peer.py RESULTS REFERENCES`.

Both files are in COCO's formats. It prints unrounded scores, without SPICE, keyed like `guidecap score`.
"""

import json
import sys
from collections import defaultdict
from pathlib import Path

from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.meteor.meteor import Meteor
from pycocoevalcap.rouge.rouge import Rouge
from pycocoevalcap.tokenizer.ptbtokenizer import PTBTokenizer


def compute_official_scores(results: list[dict], annotations: list[dict]) -> dict[str, float]:
    annotations_by_image = defaultdict(list)
    for annotation in annotations:
        annotations_by_image[annotation["image_id"]].append(annotation)
    results_by_image = {result["image_id"]: [result] for result in results}
    scored_annotations = {image_id: annotations_by_image[image_id] for image_id in results_by_image}
    references = PTBTokenizer().tokenize(scored_annotations)
    captions = PTBTokenizer().tokenize(results_by_image)

    bleu_scores, _ = Bleu(4).compute_score(references, captions, verbose=0)
    scores = {f"bleu{order}": score for order, score in enumerate(bleu_scores, 1)}
    for metric, scorer_class in ("meteor", Meteor), ("rouge_l", Rouge), ("cider", Cider):
        scores[metric], _ = scorer_class().compute_score(references, captions)
    return {metric: 100 * float(score) for metric, score in scores.items()}


def main(results_path: Path, references_path: Path) -> None:
    results = json.loads(results_path.read_bytes())
    annotations = json.loads(references_path.read_bytes())["annotations"]
    print(json.dumps(compute_official_scores(results, annotations)))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
