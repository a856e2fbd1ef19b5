"""Handwritten caption files, and arbitrary text serialized by other programs."""

import csv
import io
import json
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from guidecap.base.errors import UserError
from guidecap.datasets.references import read_references

EXPECTED_CAPTIONS = {"a.jpg": ["A dog, running", "NA"], "b c.png": ["007"]}
ROWS = 'a.jpg,"A dog, running"\na.jpg,NA\nb c.png,007\n'
TABLE_VARIANTS = {
    "clean": "image,caption\n" + ROWS,
    "byte-order mark": "\ufeffimage,caption\n" + ROWS,
    "CRLF": ("image,caption\n" + ROWS).replace("\n", "\r\n"),
    "CR": ("image,caption\n" + ROWS).replace("\n", "\r"),
    "header case and spaces": " File Name , CAPTION \n" + ROWS,
    "title": 'My "best photos, 2024\n,\n\nimage,caption\n' + ROWS,
    "empty rows": "image,caption\n\n,\n" + ROWS.replace("\n", "\n , \n"),
    "no header": ROWS,
    "concatenated": 'image,caption\na.jpg,"A dog, running"\nimage,caption\na.jpg,NA\nb c.png,007',
    "semicolons": "sep=;\nimage;caption\na.jpg;A dog, running\na.jpg;NA\nb c.png;007",
    "tabs": "text\tfile_name\nA dog, running\ta.jpg\nNA\ta.jpg\n007\tb c.png",
    "quoted newline": "image,caption\n" + ROWS.replace("dog, ", "dog,\n"),
    "unquoted comma": "image,caption\n" + ROWS.replace('"', ""),
    "padded": 'image , caption\n"a.jpg" , "A dog, running" \n a.jpg , NA\nb c.png, 007',
    "backslashes": "image,caption\n" + ROWS.replace("a.jpg", "x\\y\\a.jpg"),
    "other columns": ',id,image,caption,\n0,7,a.jpg,"A dog, running",\n1,7,a.jpg,NA,\n2,8,b c.png,007,',
    "one column per caption": 'image,caption_1,caption_2\na.jpg,"A dog, running",NA\nb c.png,007,',
    "JSON lists": 'image,raw\na.jpg,"[""A dog, running"", ""NA""]"\nb c.png,"[""007""]"',
    "Python lists": "image,captions\na.jpg,\"['A dog, running', 'NA']\"\nb c.png,['007']",
    "NumPy lists": "image,captions\na.jpg,\"['A dog, running'\n 'NA']\"\nb c.png,['007']",
    "tokens": "a.jpg#0\tA dog, running\na.jpg#1   NA\nb c.png#0\t007",
    "tokens from a spreadsheet": '"a.jpg#0","A dog, running"\n"a.jpg#1","NA"\n"b c.png#0","007"',
}


@pytest.fixture(scope="module")
def file_reader(tmp_path_factory):
    directory = tmp_path_factory.mktemp("files")

    def read_text(name, text):
        (directory / name).write_bytes(text.encode())
        return read_references(directory / name)

    return read_text


@pytest.mark.parametrize("variant", TABLE_VARIANTS)
def test_table_variants_yield_same_captions(file_reader, variant):
    assert file_reader("t.csv", TABLE_VARIANTS[variant]) == EXPECTED_CAPTIONS


def test_unpaired_quotes_in_tsv_do_not_merge_rows(file_reader):
    assert file_reader("t.txt", '1 "Open\n2 A 12"\n') == {"1": ['"Open'], "2": ['A 12"']}
    text = 'image\tcaption\na.jpg\t"Stop" it says\nb.jpg\t"Open\nc.jpg\tA 12"\n'
    assert file_reader("t.tsv", text) == {"a.jpg": ['"Stop" it says'], "b.jpg": ['"Open'], "c.jpg": ['A 12"']}


@pytest.mark.parametrize("image_id", [7, 7.0, "7"])
def test_coco_ids_are_integers_even_without_file_names(file_reader, image_id):
    assert file_reader("c.json", json.dumps({"annotations": [{"image_id": image_id, "caption": "A b"}]})) == {
        7: ["A b"]
    }


@pytest.mark.parametrize(
    ("name", "text", "expected_message"),
    [
        ("t.csv", "", "the file is empty"),
        ("t.csv", "image,caption\n", "contains no captions"),
        ("t.csv", "image,text,description\na.jpg,b,c", "dataset.caption_column to text or description"),
        ("t.csv", "image,caption,split\na.jpg,A dog, running,train", "line 2: the table has 3 columns"),
        ("t.csv", "image,caption,split\na.jpg,A dog,trian", 'line 2: the split "trian" is unknown'),
        ("t.csv", 'image,caption\na.jpg,"A dog\nb.jpg,A 12"', "line 2: a quote is not closed"),
        ("t.csv", "image,caption,subset\na.jpg,A dog,train\nb.jpg,A cat,held", 'the split "held" is unknown'),
        ("t.token", "a.jpg#0\tA dog\nthat runs", "line 2: the table has 2 columns"),
        ("t.jsonl", '{"image": "a.jpg", "text": "A"}\n{"image"', "line 2: invalid JSON"),
        (
            "t.jsonl",
            '{"image": "a.jpg", "text": {"en": "A"}}',
            "line 1: a caption or image name must be a string",
        ),
        (
            "t.jsonl",
            '{"image": "a.jpg", "text": "A \\ud83d"}',
            "line 1: a caption contains an unpaired surrogate",
        ),
        (
            "t.json",
            '{"images": [{"id": 1}], "annotations": [{"image_id": 2, "caption": "A"}]}',
            "has the id 2",
        ),
        ("t.json", '{"images": [], "annotations": [{"bbox": []}]}', "image,caption,split"),
        ("t.xlsx", "PK", "not a zip file"),
    ],
)
def test_malformed_file_is_rejected_with_its_cause(file_reader, name, text, expected_message):
    with pytest.raises(UserError, match=expected_message):
        file_reader(name, text)


seeded_settings = settings(derandomize=True, database=None, deadline=None, max_examples=60)
special_texts = st.text(
    st.sampled_from(list("\"',;|\t\n#\\ xé犬")) | st.characters(codec="utf-8"), max_size=12
)
caption_texts = st.builds("{}word{}".format, special_texts, special_texts)
caption_sets = st.dictionaries(
    st.text("ab1é_", min_size=1, max_size=5).map("{}.jpg".format),
    st.lists(caption_texts, min_size=1, max_size=3),
    min_size=1,
    max_size=4,
)


def normalize_captions(captions):
    return {
        name: [" ".join(unicodedata.normalize("NFC", text).split()) for text in texts]
        for name, texts in captions.items()
    }


@seeded_settings
@given(
    caption_sets, st.sampled_from(",;\t|"), st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]), st.booleans()
)
def test_csv_module_output_round_trips(file_reader, captions, delimiter, quoting, is_reversed):
    rows = [("image", "caption"), *((name, text) for name, texts in captions.items() for text in texts)]
    stream = io.StringIO()
    csv.writer(stream, delimiter=delimiter, quoting=quoting).writerows(
        row[::-1] if is_reversed else row for row in rows
    )
    assert file_reader("t.csv", stream.getvalue()) == normalize_captions(captions)


@seeded_settings
@given(caption_sets, st.booleans())
def test_json_layouts_round_trip(file_reader, captions, ensure_ascii):
    def dump_json(value):
        return json.dumps(value, ensure_ascii=ensure_ascii)

    records = [{"file_name": name, "text": texts} for name, texts in captions.items()]
    karpathy = [
        {"filename": name, "sentences": [{"raw": text} for text in texts]} for name, texts in captions.items()
    ]
    coco = {
        "images": [{"id": index, "file_name": name} for index, name in enumerate(captions)],
        "annotations": [
            {"image_id": index, "caption": text}
            for index, texts in enumerate(captions.values())
            for text in texts
        ],
    }
    expected = normalize_captions(captions)
    assert file_reader("t.jsonl", "\n".join(map(dump_json, records))) == expected
    assert file_reader("t.json", dump_json(records)) == expected
    assert file_reader("t.json", dump_json(captions)) == expected
    assert file_reader("t.json", dump_json({"images": karpathy})) == expected
    assert file_reader("t.json", dump_json(coco)) == dict(enumerate(expected.values()))


json_keys = st.sampled_from(
    ["images", "annotations", "id", "image_id", "caption", "filename", "sentences", "tokens"]
)
json_documents = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | st.sampled_from(["a.jpg", "A dog", ""]),
    lambda children: st.lists(children, max_size=3) | st.dictionaries(json_keys, children, max_size=3),
)
csv_fragments = st.lists(
    st.sampled_from(["image", "caption", "split", "a.jpg", "dog", *"\",;|\t\n\n []'#"]), max_size=25
)


@settings(seeded_settings, max_examples=300)
@given(
    st.tuples(st.just("t.json"), json_documents.map(json.dumps))
    | st.tuples(st.just("t.csv"), csv_fragments.map("".join))
)
def test_random_input_yields_captions_or_error_naming_the_file(file_reader, name_and_text):
    name, text = name_and_text
    try:
        assert all(file_reader(name, text).values())
    except UserError as error:
        assert name in str(error)
