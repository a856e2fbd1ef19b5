import numpy as np
from PIL import Image

from benchmarks import review_order
from guidecap.base.files import hash_file

ANIMALS = ["cat", "dog", "gull", "horse", "trout"]


def test_both_measurements_solve_separable_classes_from_cached_embeddings(tmp_path, monkeypatch, capsys):
    dataset_directory = tmp_path / "animals"
    dataset_directory.mkdir()
    rng = np.random.default_rng(0)
    for index in range(50):
        image_path = dataset_directory / f"{index}.png"
        Image.new("L", (8, 8), index).save(image_path)
        image_path.with_suffix(".txt").write_text(f"A {ANIMALS[index % 5]}.")
        np.save(tmp_path / hash_file(image_path), np.eye(16)[index % 5] + rng.normal(0, 0.02, 16))
    text_embeddings = {f"A {animal}.": np.eye(16)[index] for index, animal in enumerate(ANIMALS)}
    monkeypatch.setattr(review_order, "load_text_embedder", lambda: text_embeddings.get)
    monkeypatch.setattr(review_order, "CORRECTION_COUNTS", (20,))
    monkeypatch.setattr(review_order, "TEST_IMAGE_COUNT", 10)

    review_order.report_swaps([dataset_directory], tmp_path, seed_count=2)
    name, image_count, recall, *_ = capsys.readouterr().out.splitlines()[-1].split()
    assert (name, image_count) == ("animals", "50")
    assert int(recall) >= 60  # a caption may be swapped for an identical one
    review_order.report_corrections([dataset_directory], tmp_path, seed_count=2)
    assert "Keyword F1, this order 100.0" in " ".join(capsys.readouterr().out.split())
