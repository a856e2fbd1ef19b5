"""The `dataset` stage and the image listing, in a project that has corrections."""

import shutil
import tarfile
from pathlib import Path

import pytest
from PIL import Image

from guidecap.base.files import hash_file
from guidecap.datasets import image_hashes
from guidecap.datasets.corrections import Correction, CorrectionLog, Update
from guidecap.datasets.inventory import list_images
from guidecap.datasets.origin import record_generated_lines


def save_corrections(name, *corrections):
    """Set the corrections of an image, which are (text, origin) or (text, origin, replaces)."""
    log = CorrectionLog(Path())
    sha256 = hash_file(Path("set", name))
    fields = (dict(zip(["text", "origin", "replaces"], values, strict=False)) for values in corrections)
    log.append([Update(sha256, name, log.get_revision(sha256), [Correction(**item) for item in fields])])


def write_images(dataset_builder, count, directory="."):
    names = [str(Path(directory, f"bird{index}.png")) for index in range(count)]
    for name in names:
        dataset_builder.write_image(name)
    return names


def write_split_dataset(dataset_builder):
    dataset_builder.write_images()
    rows = [f"{name},Bird {name[:2]}.,{split},{name}" for name, split in dataset_builder.splits.items()]
    dataset_builder.write_text("captions.csv", ["image,caption,split,nest", *rows])


def read_dataset_files():
    return {path: path.read_bytes() for path in Path("set").rglob("*.*")}


def test_corrections_change_captions_but_not_dataset_or_image_table(dataset_builder, capsys):
    write_split_dataset(dataset_builder)
    original_files = read_dataset_files()
    original = dataset_builder.load()
    save_corrections("10.jpg", ("A gull.", "written", "Bird 10."))
    save_corrections("11.jpg", ("A draft.", "accepted"))
    save_corrections("14.jpg", ("Bird 14.", "confirmed", "Bird 14."), ("Another draft.", "accepted"))
    save_corrections("15.jpg", ("An edited draft.", "edited", "Bird 15."))
    output = dataset_builder.load()
    assert output.captions == original.captions | {
        "10.jpg": ["A gull."],
        "11.jpg": ["Bird 11.", "A draft."],
        "15.jpg": ["An edited draft."],
    }
    assert output.image_bytes == original.image_bytes
    assert read_dataset_files() == original_files
    assert output.metrics["corrections"] == {"confirmed": 1, "written": 1, "edited": 1, "accepted": 1}
    assert output.left_out == {"held_out_drafts": 1}
    assert "Corrections: 1 confirmed, 1 written, 1 edited, 1 accepted." in capsys.readouterr().err


def test_uncaptioned_dataset_trains_after_four_references(dataset_builder):
    names = write_images(dataset_builder, 12)
    assert (
        "Run `guidecap review` to draft and correct captions: training needs 4"
        in dataset_builder.get_load_error()
    )
    for name in names[:6]:
        save_corrections(name, (f"Draft of {name}", "accepted"))
    for name in names[6:9]:
        save_corrections(name, (f"Text of {name}", "edited"))
    assert (
        "has 3 captioned images, and needs 1 more. Its 6 unedited drafts" in dataset_builder.get_load_error()
    )
    save_corrections(names[9], ("A tern.", "written"))
    output = dataset_builder.load()
    assert output.metrics["images"] == {"train": 8, "val": 1, "test": 1}
    assert {output.splits[name] for name in names[:6]} == {"train"}
    assert output.left_out == {"images_without_captions": 2}


def test_corrections_move_no_other_image(dataset_builder):
    names = write_images(dataset_builder, 40)
    for name in names[:30]:
        dataset_builder.write_text(name.replace(".png", ".txt"), f"Caption of {name}")
    for name in names[:10]:
        Image.open(f"set/{name}").resize((128, 128)).save(f"set/{name}")
    shares = {"val_share": 0.3, "test_share": 0.3}
    original_splits = dataset_builder.load(**shares).splits
    for name in names[30:]:
        save_corrections(name, (f"Text of {name}", "written"))
    for name in names[:10]:  # the largest image of a group determines its split
        Image.open(f"set/{name}").resize((200, 200)).save(f"set/large_{name}")
        save_corrections(f"large_{name}", (f"Copy of {name}", "written"))
    splits = dataset_builder.load(**shares).splits
    assert splits.items() >= original_splits.items()
    assert [splits[f"large_{name}"] for name in names[:10]] == [splits[name] for name in names[:10]]
    assert len({splits[name] for name in names[30:]}) > 1


@pytest.mark.parametrize("overrides", [{}, {"folds": 2, "fold": 1, "folds_exclude_test": True}])
def test_draft_that_overlaps_held_out_image_is_excluded(dataset_builder, overrides):
    write_split_dataset(dataset_builder)
    names = write_images(dataset_builder, 8)
    Image.open("set/15.jpg").save("set/copy.png")
    rows = [f"{names[0]},,,15.jpg", f"{names[1]},,test,", f"{names[2]},,,"]
    rows += (f"{name},Caption of {name},train," for name in names[3:])
    with Path("set/captions.csv").open("a") as stream:
        stream.write("\n".join(rows))
    for name in "copy.png", *names[:3]:
        save_corrections(name, (f"Draft of {name}", "accepted"))
    output = dataset_builder.load(group_column="nest", **overrides)
    drafts = {name: output.splits[name] for name, [text] in output.captions.items() if "Draft" in text}
    assert drafts == {names[2]: "train"}
    assert output.left_out["held_out_drafts"] == 3


def test_directories_define_splits_of_uncaptioned_dataset(dataset_builder):
    train_names = write_images(dataset_builder, 5, "train")
    [test_name] = write_images(dataset_builder, 1, "test")
    for name in train_names:
        save_corrections(name, (f"Text of {name}", "written"))
    assert "The test split is empty according to the directory names" in dataset_builder.get_load_error()
    save_corrections(test_name, ("A tern.", "written"))
    output = dataset_builder.load()
    assert [name for name, split in output.splits.items() if split == "test"] == [test_name]


def test_correction_follows_renamed_image_and_deletion_excludes_image(dataset_builder):
    write_split_dataset(dataset_builder)
    renamed_name, removed_name = write_images(dataset_builder, 2)
    for name in renamed_name, removed_name:
        save_corrections(name, ("A tern.", "written"))
    save_corrections("10.jpg", ("", "written", "Bird 10."))
    Path("set", renamed_name).rename("set/tern.png")
    Path("set", removed_name).unlink()
    output = dataset_builder.load()
    assert output.captions["tern.png"] == ["A tern."]
    assert "10.jpg" not in output.paths
    expected_counts = {"images_without_captions": 1, "deleted_captions": 1, "corrections_of_no_image": 1}
    assert output.left_out == expected_counts


def test_added_image_keeps_coco_ids_of_other_images(dataset_builder):
    dataset_builder.write_images()
    images = [{"id": int(name[:2]), "file_name": name} for name in dataset_builder.image_names[:5]]
    annotations = [{"image_id": image["id"], "caption": f"Bird {image['id']}."} for image in images]
    dataset_builder.write_files({"captions.json": {"images": images, "annotations": annotations}})
    save_corrections("15.jpg", ("A tern.", "written"))
    assert list(dataset_builder.load().paths)[:-1] == [10, 11, 12, 13, 14]


def test_listing_has_each_distinct_image_and_hashes_it_once(dataset_builder, monkeypatch):
    write_split_dataset(dataset_builder)
    dataset_builder.write_image("new/tern.png")
    shutil.copy("set/10.jpg", "set/0_copy.jpg")
    images = list_images(dataset_builder.create_params())
    assert [(image.name, image.captions, image.split) for image in images] == [
        *((name, [f"Bird {name[:2]}."], split) for name, split in dataset_builder.splits.items()),
        ("new/tern.png", [], "train"),
    ]
    with monkeypatch.context() as patch:
        patch.delattr(image_hashes, "hash_file")
        assert list_images(dataset_builder.create_params()) == images
    dataset_builder.write_image("new/tern.png", content="other pixels")
    assert all(
        image.sha256 == hash_file(image.path) for image in list_images(dataset_builder.create_params())
    )


def test_listing_omits_generated_captions(dataset_builder):
    dataset_builder.write_image("gull.png")
    record_generated_lines(Path("set/gull.txt"), ["A draft."])
    dataset_builder.write_text("gull.txt", "A draft.")
    [image] = list_images(dataset_builder.create_params())
    assert (image.captions, image.split) == ([], None)


def test_uncaptioned_shard_is_listed_and_corrected(dataset_builder):
    names = write_images(dataset_builder, 5)
    with tarfile.open("set/images.tar", "w") as archive:
        for name in names:
            archive.add(f"set/{name}", name)
            Path("set", name).unlink()
    params = dataset_builder.create_params()
    images = list_images(params)
    assert [image.sha256 for image in images] == [hash_file(image.path) for image in images]
    corrections = [[Correction(text=f"Text of {name}", origin="written")] for name in names]
    CorrectionLog(Path()).append(
        [Update(image.sha256, image.name, 0, items) for image, items in zip(images, corrections, strict=True)]
    )
    output = dataset_builder.load()
    assert output.captions == {name: [f"Text of {name}"] for name in names}
    assert [image.split for image in list_images(params)] == [output.splits[name] for name in names]
