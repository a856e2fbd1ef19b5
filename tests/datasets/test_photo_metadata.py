"""Descriptions in XMP sidecars, and in an image's XMP, IPTC or EXIF."""

import struct
from pathlib import Path

import pytest

from guidecap.base.errors import UserError
from guidecap.datasets import xmp
from guidecap.datasets.loading import read_dataset
from guidecap.datasets.origin import record_generated_lines
from guidecap.datasets.readers import photo_metadata
from tests.datasets.file_encoders import encode_xmp, write_photo

CAPTION = "Zoë feeds a gull & a tern."


def read_captions(dataset_builder, **overrides):
    dataset = read_dataset(dataset_builder.create_params(**overrides), Path("extracted"))
    return {example.id: example.captions for example in dataset.examples}


def insert_iptc_caption(path, caption):
    """Insert a Photoshop resource with the IPTC record 2:120 after the JPEG's start marker."""
    record = b"\x1c\x02\x78" + struct.pack(">H", len(caption)) + caption
    segment = b"Photoshop 3.0\x008BIM\x04\x04\0\0" + struct.pack(">I", len(record)) + record
    content = path.read_bytes()
    path.write_bytes(content[:2] + b"\xff\xed" + struct.pack(">H", len(segment) + 2) + segment + content[2:])


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tif", ".avif", ".heic"])
@pytest.mark.parametrize("field", ["exif_text", "xmp_text"])
def test_embedded_description_is_read(dataset_builder, suffix, field):
    write_photo(dataset_builder.create_path(f"a{suffix}"), **{field: CAPTION})
    assert read_captions(dataset_builder) == {f"a{suffix}": [CAPTION]}


def test_precedence_is_sidecar_xmp_iptc_exif(dataset_builder):
    for name, xmp_text in {"a": "From XMP.", "b": "From XMP.", "c": "", "d": ""}.items():
        write_photo(dataset_builder.create_path(f"{name}.jpg"), "From EXIF.", xmp_text)
        if name != "d":
            insert_iptc_caption(Path(f"set/{name}.jpg"), b"From IPTC.")
    dataset_builder.write_files({"a.XMP": encode_xmp("From a\nsidecar."), "b.jpg.xmp": encode_xmp("")})
    expected = ["From a sidecar."], ["From XMP."], ["From IPTC."], ["From EXIF."]
    assert tuple(read_captions(dataset_builder).values()) == expected


def test_dataset_with_caption_files_reads_no_metadata(dataset_builder, monkeypatch):
    monkeypatch.setattr(photo_metadata, "_read_source", None)
    write_photo(dataset_builder.create_path("a.jpg"), CAPTION)
    write_photo(dataset_builder.create_path("b.jpg"), CAPTION)
    dataset_builder.write_files({"a.txt": "A tern.", "a.xmp": encode_xmp(CAPTION)})
    assert read_captions(dataset_builder) == {"a.jpg": ["A tern."]}


def test_defaults_are_ignored(dataset_builder):
    defaults = [
        "OLYMPUS DIGITAL CAMERA   ",
        "DCIM\\100GOPRO",
        "oznorWO",
        "Exif_JPEG_420",
        "IMG_0042",
        "default",
    ]
    texts = [
        *defaults,
        "Processed with VSCO with c1 preset",
        *["Acme Zoom Pro"] * 5,
        "Sunset",
        "2019年的春天",
    ]
    for index, text in enumerate(texts):
        write_photo(dataset_builder.create_path(f"{index}.jpg"), text)
    assert list(read_captions(dataset_builder).values()) == [["Sunset"], ["2019年的春天"]]


def test_invalid_embedded_packet_does_not_hide_exif(dataset_builder):
    path = dataset_builder.create_path("a.jpg")
    write_photo(path, CAPTION, "From XMP.")
    path.write_bytes(path.read_bytes().replace(b"</rdf:RDF>", b"</rdf:XYZ>"))
    assert read_captions(dataset_builder) == {"a.jpg": [CAPTION]}


def test_legacy_encoding_requires_the_parameter(dataset_builder):
    write_photo(dataset_builder.create_path("a.jpg"))
    insert_iptc_caption(Path("set/a.jpg"), CAPTION.encode("cp1252"))
    assert "a.jpg: its description is not utf-8 text" in dataset_builder.get_load_error()
    assert read_captions(dataset_builder, encoding="cp1252") == {"a.jpg": [CAPTION]}


def test_model_output_is_excluded_even_inside_the_image(dataset_builder):
    for name, xmp_text in {"a": "", "b": "A draft.", "c": CAPTION}.items():
        write_photo(dataset_builder.create_path(f"{name}.jpg"), xmp_text=xmp_text)
        record_generated_lines(Path(f"set/{name}.jpg.xmp"), ["A draft."])
        dataset_builder.write_files({f"{name}.jpg.xmp": encode_xmp("A draft.")})
    dataset = read_dataset(dataset_builder.create_params(), Path("extracted"))
    assert [example.captions for example in dataset.examples] == [[CAPTION]]
    assert dataset.excluded_counts["generated_captions"] == 3


@pytest.mark.parametrize(
    ("files", "expected_message"),
    [
        ({"a.xmp": b'<!DOCTYPE x [<!ENTITY e "text">]>' + encode_xmp(CAPTION)}, "document type declaration"),
        ({"a.xmp": encode_xmp(CAPTION)[:-9]}, "a.xmp: the XMP is invalid XML"),
        ({"a.xmp": b"<a>" * 5000 + b"</a>" * 5000}, "a.xmp: the XMP"),
        ({"a.xmp": encode_xmp(CAPTION), "a.jpg.xmp": encode_xmp("A tern.")}, "different captions"),
        ({"a.xmp": encode_xmp(CAPTION), "a.png": b""}, "may describe a.jpg or a.png"),
        ({"a.xmp": encode_xmp(en="A gull.", de="Eine Möwe.")}, "language may be en or de"),
    ],
    ids=["entity", "truncated", "deep", "two sidecars", "two images", "two languages"],
)
def test_invalid_sidecar_is_rejected(dataset_builder, files, expected_message):
    write_photo(dataset_builder.create_path("a.jpg"))
    dataset_builder.write_files(files)
    with pytest.raises(UserError, match=expected_message):
        read_captions(dataset_builder)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_default_language_is_read_in_any_unicode_encoding(encoding):
    packet = encode_xmp(CAPTION, de="Eine Möwe.").decode().encode(encoding)
    assert xmp.select_description(xmp.read_descriptions(packet)) == CAPTION
