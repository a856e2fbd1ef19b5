"""The errors, log messages and counts for files that are ambiguous, unreadable or partly excluded."""

import pytest

from tests.datasets.numbered_samples import (
    SAMPLES,
    TABLE,
    assert_samples_are_read,
    create_sidecars,
    format_lines,
    map_samples,
    write_layout,
)


def test_json_sidecars_require_named_caption_column(dataset_builder):
    write_layout(dataset_builder, create_sidecars(".json", lambda sample: {"prompt": sample.caption}))
    assert "dataset.caption_column to prompt." in dataset_builder.get_load_error()
    assert_samples_are_read(dataset_builder, caption_column="prompt")


def test_rejected_and_precanned_captions_are_excluded_and_counted(dataset_builder):
    annotations = map_samples(
        lambda sample: {"image_id": sample.name, "caption": sample.caption, "is_rejected": False}
    )
    annotations += [annotations[0] | {"is_rejected": True}, annotations[1] | {"is_precanned": True}]
    write_layout(dataset_builder, {"c.json": {"annotations": annotations}})
    assert assert_samples_are_read(dataset_builder).excluded_counts["rejected_captions"] == 2


def test_first_row_with_missing_image_is_not_a_title(dataset_builder):
    write_layout(
        dataset_builder, {"c.txt": "IMG 7\tA tern dives for fish.\n" + format_lines("{stem}\t{caption}")}
    )
    assert 'line 1: image "IMG 7" was not found' in dataset_builder.get_load_error()


def test_log_line_lists_files_and_columns(dataset_builder, capsys):
    write_layout(
        dataset_builder,
        {
            "c.csv": "Photo,Caption,Second caption,Type\n"
            + format_lines('{name},"{caption}",{second_caption},{split}')
        },
    )
    assert_samples_are_read(dataset_builder, caption_count=2, has_splits=True)
    expected_log = "Read set/c.csv (image: Photo, caption: Caption + Second caption, split: Type).\n"
    assert capsys.readouterr().err == expected_log


@pytest.mark.parametrize(
    ("header", "row_template", "parameter", "choices"),
    [
        ("image,alt text,comment", '{name},"{caption}",checked twice', "caption", "alt text or comment"),
        ("image,Bildtext,comment", '{name},"{caption}",checked twice', "caption", "Bildtext or comment"),
        (
            "image,caption_en,caption_de",
            '{name},"{caption}",{second_caption}',
            "caption",
            "caption_en or caption_de",
        ),
        (
            "image,caption,blip_caption",
            '{name},"{caption}",{second_caption}',
            "caption",
            "caption or blip_caption",
        ),
        ("image,caption,caption_b", '{name},"{caption}",Gull no{stem}', "caption", "caption or caption_b"),
        ("image,captions,", '{name},"{caption}",{second_caption}', "caption", "captions or column_3"),
        ("", "{name}\t{caption}\t{second_caption}", "caption", "column_2 or column_3"),
        ("before,after,caption", '{name},x{name},"{caption}"', "image", "before or after"),
        ("image,caption,split1,split2", '{name},"{caption}",train,{split}', "split", "split1 or split2"),
    ],
)
def test_ambiguous_columns_are_rejected_until_one_is_selected(
    dataset_builder, header, row_template, parameter, choices
):
    write_layout(dataset_builder, {"c.csv": f"{header}\n{format_lines(row_template)}"})
    assert f"dataset.{parameter}_column to {choices}." in dataset_builder.get_load_error()
    assert_samples_are_read(dataset_builder, **{f"{parameter}_column": choices.split(" or ")[0]})


@pytest.mark.parametrize("parameter", ["image_column", "split_column", "caption_column"])
def test_requested_column_must_exist(dataset_builder, parameter):
    write_layout(dataset_builder, {"c.csv": TABLE})
    message = dataset_builder.get_load_error(**{parameter: "typo"})
    assert "`typo`" in message
    assert f"dataset.{parameter}" in message


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("c.xml", "<captions/>"),
        ("c.xlsx", "PK"),
        ("c.parquet", "PAR1"),
        ("c.tar", "Not one"),
        ("c.json", "{"),
        ("c.csv", "image,question\n" + format_lines("{name},{second_caption}")),
        ("c.csv", "image,title,feedback\n" + format_lines("{name},Gull,{second_caption}")),
        ("c.txt", format_lines("{name} 3")),
    ],
)
def test_unreadable_file_error_names_file_and_table_format(dataset_builder, name, content):
    write_layout(dataset_builder, {name: content})
    for message in dataset_builder.get_load_error(), dataset_builder.get_load_error(captions=name):
        assert f"set/{name}" in message
        assert "image,caption,split" in message


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_file_in_another_encoding_is_not_skipped(dataset_builder, encoding):
    write_layout(
        dataset_builder, {"c.csv": TABLE, "test.txt": f"# été\n{SAMPLES[0].name}\n".encode(encoding)}
    )
    assert "set/test.txt, line 1: the file is not utf-8 text" in dataset_builder.get_load_error()
    assert "set/test.txt, line 1: the file is not utf-8 text" in dataset_builder.get_load_error(
        captions="c.csv"
    )


def test_mixed_encodings_error_does_not_suggest_encoding_parameter(dataset_builder):
    write_layout(
        dataset_builder, {f"images/{sample.stem}.txt": "Un café".encode("cp1252") for sample in SAMPLES}
    )
    assert "dataset.encoding" in dataset_builder.get_load_error()
    assert dataset_builder.load(encoding="cp1252").captions["0040.png"] == ["Un café"]
    write_layout(dataset_builder, {f"images/{sample.stem}.txt": "Un café" for sample in SAMPLES[1:]})
    assert (
        dataset_builder.get_load_error()
        == "set/images/0040.txt, line 1: the file is not utf-8 text. Save it as UTF-8."
    )
    assert "set/images/0041.txt: the file is UTF-8, which cp1252" in dataset_builder.get_load_error(
        encoding="cp1252"
    )


def test_unsupported_images_are_counted_and_logged(dataset_builder, capsys):
    write_layout(dataset_builder, {"c.csv": TABLE, "images/raw.CR3": "?"})
    assert dataset_builder.load().left_out == {"images_in_other_formats": 1}
    assert "set/images/raw.CR3" in capsys.readouterr().err
