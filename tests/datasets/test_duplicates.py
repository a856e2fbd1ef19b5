"""Copies of an image, in any format, are loaded and share a split."""

from PIL import ExifTags

from tests.images.factories import ROTATED_HEIC, create_exif, create_photo, encode_image


def load_splits(dataset_builder, content_by_name):
    for name, content in content_by_name.items():
        dataset_builder.create_path(name).write_bytes(content)
    dataset_builder.write_text("c.csv", ["image,caption", *(f"{name},Noise" for name in content_by_name)])
    return dataset_builder.load(val_share=0.3, test_share=0.3).splits


def test_split_is_unchanged_by_metadata_or_a_smaller_copy(dataset_builder):
    images = {f"{seed}.jpg": create_photo(seed, size=(120, 90)) for seed in range(20)}
    original_files = {name: encode_image(image) for name, image in images.items()}
    original_splits = load_splits(dataset_builder, original_files)

    exif = create_exif(ExifTags.Base.Artist, "Ada")
    tagged_files = {name: encode_image(image, exif=exif) for name, image in images.items()}
    downscaled_files = {
        f"{name}.png": encode_image(image.resize((80, 60)), "PNG") for name, image in images.items()
    }
    expected = original_splits | {f"{name}.png": split for name, split in original_splits.items()}
    assert load_splits(dataset_builder, tagged_files | downscaled_files) == expected


def test_copies_across_predefined_splits_are_counted(dataset_builder):
    images = [create_photo(seed) for seed in (0, 1, 2, 3, 9)]
    images.append(images[0].resize((200, 150)))
    for name, image in zip(dataset_builder.image_names, images, strict=True):
        image.save(dataset_builder.create_path(name))
    rows = [f"{name},Noise,{split}" for name, split in dataset_builder.splits.items()]
    dataset_builder.write_text("c.csv", ["image,caption,split", *rows])
    output = dataset_builder.load()
    assert output.splits == dataset_builder.splits
    assert output.metrics["shared_between_splits"] == 1


def test_heic_and_avif_images_are_loaded(dataset_builder):
    dataset_builder.write_images()
    dataset_builder.create_path("IMG_1.HEIC").write_bytes(ROTATED_HEIC)
    dataset_builder.write_image("IMG_2.avif")
    dataset_builder.write_table(extra_rows=["IMG_1.HEIC,Dark and light", "IMG_2,Noise"])
    output = dataset_builder.load()
    assert len(output.captions) == 8
    assert output.left_out == {}
