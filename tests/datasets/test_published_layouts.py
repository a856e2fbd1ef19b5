"""The same images and captions in the layouts of published datasets and tools."""

import json

import pytest

from tests.datasets.file_encoders import encode_parquet, encode_tar, encode_workbook
from tests.datasets.numbered_samples import (
    DATA_FRAME,
    FAILED_DOWNLOAD,
    SAMPLES,
    TABLE,
    assert_samples_are_read,
    create_chat,
    create_download_record,
    create_sidecars,
    create_turns,
    format_lines,
    map_samples,
    map_splits,
    write_layout,
)

ONE_CAPTION_LAYOUTS = {
    "name and space": {"c.txt": format_lines("{name} {caption}")},
    "name and colon": {"c.txt": format_lines("images/{name}: {caption}")},
    "stem and space": {"c.txt": format_lines("{stem} {caption}")},
    "stem and space under a title": {"c.txt": "Report\n# Taken: 2024\n\n" + format_lines("{stem} {caption}")},
    "tagged stem": {"c.txt": format_lines("{stem}#zh#0 {caption}")},
    "stem and bare comma": {"c.csv": format_lines("{stem},{caption}")},
    "stem without its zeros": {
        "c.csv": "id,caption\n" + format_lines('{stem},"{caption}"').replace("00", "")
    },
    "caption first": {"c.tsv": format_lines("{caption}\t{name}")},
    "numbered, no header": {"c.txt": format_lines("{name}| 0| {caption}")},
    "German column names": {"c.csv": "Bild;Breite;Text auf Deutsch\n" + format_lines("{stem};8;{caption}")},
    "unusual id column name": {"c.csv": ",uid,caption\n" + format_lines('7,{stem},"{caption}"')},
    "parent-relative paths": {
        "c.csv": "image,caption\n" + format_lines('../input/birds/jpg/{name},"{caption}"')
    },
    "longer paths": {"c.csv": "image,caption\n" + format_lines('data/birds/images/{name},"{caption}"')},
    "URLs": {"c.csv": "url,caption\n" + format_lines('https://example.org/a/{name},"{caption}"')},
    "license column": {
        "c.csv": "image,text,terms\n" + format_lines('{name},"{caption}",Free for all to use')
    },
    "comment column and `caption`": {
        "c.csv": "image,comment,caption\n" + format_lines('{name},{second_caption},"{caption}"')
    },
    "extra keywords": {
        "c.txt": format_lines("{stem}\t {caption}"),
        "k.txt": format_lines("{stem}\t\tbird\tpost"),
    },
    "extra short keywords": {
        "c.txt": format_lines("{stem}\t{caption}"),
        "k.txt": format_lines("{stem}\tbird, post"),
    },
    "`train` as a class label": {
        "c.csv": "image,caption,label\n"
        + format_lines('{name},"{caption}",{split}').replace("test", "bus").replace("val", "car")
    },
    "extra labels": {
        "c.csv": TABLE,
        "l.txt": format_lines("{name} gull"),
        "l.json": {sample.stem: 3 for sample in SAMPLES},
    },
    "extra titles": {"c.csv": TABLE, "t.csv": "image,title\n" + format_lines("{name},{second_caption}")},
    "extra predictions": {
        "c.csv": TABLE,
        "test_scores.csv": "image,score\n" + format_lines("{name},3", SAMPLES[:2]),
    },
    "extra boxes": {"c.csv": TABLE}
    | {f"labels/{sample.stem}.txt": "0 0.5 0.5 0.1 0.1" for sample in SAMPLES},
    "extra image archive": {
        "c.csv": TABLE,
        "images.tar": encode_tar(map_samples(lambda sample: (sample.name, sample.png))),
    },
    "extra notes": {
        "c.csv": TABLE,
        "notes.txt": "Vérifié hier, à midi".encode("cp1252"),
        "a.json": {"b": 1},
    },
    "sidecars and notes": {f"images/{sample.stem}.txt": sample.caption for sample in SAMPLES}
    | {"images/a.txt": b"d\xe9j\xe0 vu"},
    "sidecars in a separate directory": {f"text/{sample.stem}.txt": sample.caption for sample in SAMPLES},
    "kohya": {f"images/{sample.stem}.caption": sample.caption for sample in SAMPLES},
    "names to captions": {"c.json": {sample.name: sample.caption for sample in SAMPLES}},
    "stems to records": {"c.json": {sample.stem: {"id": 1, "caption": sample.caption} for sample in SAMPLES}},
    "ids to records": {
        "c.json": {f"k{sample.stem}": {"file": sample.name, "text": sample.caption} for sample in SAMPLES}
    },
    "pairs": {"c.json": map_samples(lambda sample: [sample.name, sample.caption])},
    "under a key": {
        "c.json": {
            "info": {"a": 1},
            "birds": map_samples(lambda sample: {"img": sample.name, "alt": sample.caption}),
        }
    },
    "ids under a key": {
        "c.json": {
            "licenses": [{}],
            "data": map_samples(lambda sample: {"id": sample.stem, "text": sample.caption}),
        }
    },
    "mapping under a key": {
        "c.json": {"version": 1, "captions": {sample.stem: sample.caption for sample in SAMPLES}}
    },
    "pandas' columns": {"c.json": DATA_FRAME.to_json()},
    "lists as columns": {"c.json": DATA_FRAME.to_dict("list")},
    "chat": {"c.jsonl": "\n".join(map_samples(lambda sample: json.dumps(create_chat(sample))))},
    "LLaVA": {
        "c.json": map_samples(
            lambda sample: {
                "image": sample.name,
                "conversations": [
                    {"from": "human", "value": "<image>"},
                    {"from": "gpt", "value": sample.caption},
                ],
            }
        )
    },
    "prompt and response": {
        "c.json": map_samples(
            lambda sample: {
                "images": [sample.name],
                "prompt": "Say what is here.",
                "response": sample.caption,
            }
        )
    },
    "workbook": {
        "c.xlsx": encode_workbook(
            {
                "a": [
                    ["Birds"],
                    [],
                    ["ID", "Alt text"],
                    *map_samples(lambda sample: [int(sample.stem), sample.caption]),
                ]
            }
        )
    },
    "a chat as Arrow's columns": {
        "c.parquet": encode_parquet(
            map_samples(
                lambda sample: {
                    "image": sample.name,
                    "conversations": {"from": ["human", "gpt"], "value": ["Say it.", sample.caption]},
                }
            )
        )
    },
    "extra features": {"c.csv": TABLE} | map_splits("{}_features.pkl", lambda _: b"?"),
    "name and dash": {"c.txt": format_lines("{name} – {caption}")},
    "JSON sidecars": create_sidecars(".json", create_download_record),
    "Google Takeout": create_sidecars(
        ".png.json", lambda sample: {"title": sample.name, "description": sample.caption, "geoData": {}}
    ),
    "extra LabelMe": {"c.csv": TABLE}
    | create_sidecars(".json", lambda sample: {"shapes": [], "imagePath": sample.name}),
    "img2dataset": create_sidecars(".json", create_download_record)
    | create_sidecars(".txt", lambda sample: sample.caption)
    | {"images.parquet": encode_parquet([*map_samples(create_download_record), FAILED_DOWNLOAD])},
    "Conceptual Captions": {"c.tsv": format_lines("{caption}\thttps://example.org/a/{name}")},
    "chat of speakers": {
        "c.json": map_samples(
            lambda sample: {"image": sample.name, "conversation": create_turns(sample, "speaker", "text")}
        )
    },
    "chat in a cell": {
        "c.csv": DATA_FRAME.assign(
            caption=map_samples(lambda sample: json.dumps(create_turns(sample, "from", "value")))
        ).to_csv()
    },
    "COCO with ids that are other images' stems": {
        "c.json": {
            "images": map_samples(lambda sample: {"id": 87 - int(sample.stem), "path": sample.name}),
            "annotations": map_samples(
                lambda sample: {"image_id": 87 - int(sample.stem), "caption": sample.caption}
            ),
        }
    },
    "COCO with `captions` in another order": {
        "c.json": {
            "images": map_samples(lambda sample: {"id": sample.stem, "file_name": sample.name}),
            "captions": map_samples(
                lambda sample: {"image_id": sample.stem, "caption": sample.caption}, SAMPLES[::-1]
            ),
        }
    },
    "parquet of names": {"c.parquet": DATA_FRAME.to_parquet()},
}
TWO_CAPTION_LAYOUTS = {
    "second caption": {
        "c.csv": "image,caption,second caption\n" + format_lines('{name},"{caption}",{second_caption}')
    },
    "repeated column name": {
        "c.csv": "image,caption,caption\n" + format_lines('{name},"{caption}",{second_caption}')
    },
    "numbered references": {
        "c.csv": "image,ref 1,ref 2\n" + format_lines('{name},"{caption}",{second_caption}')
    },
    "list in JSON sidecars": create_sidecars(".json", lambda sample: sample.captions),
    "objects in a cell": {
        "c.csv": DATA_FRAME.assign(
            caption=map_samples(lambda sample: [{"raw": sample.caption}, {"raw": sample.second_caption}])
        ).to_csv()
    },
    "stems to lists": {"c.json": {sample.stem: sample.captions for sample in SAMPLES}},
    "stems to objects": {
        "c.json": {
            sample.stem: [{"caption": sample.caption}, {"caption": sample.second_caption}]
            for sample in SAMPLES
        }
    },
}


@pytest.mark.parametrize("layout", ONE_CAPTION_LAYOUTS)
def test_layout_with_one_caption_per_image_is_read(dataset_builder, layout):
    write_layout(dataset_builder, ONE_CAPTION_LAYOUTS[layout])
    assert_samples_are_read(dataset_builder)


@pytest.mark.parametrize("layout", TWO_CAPTION_LAYOUTS)
def test_layout_with_two_captions_per_image_is_read(dataset_builder, layout):
    write_layout(dataset_builder, TWO_CAPTION_LAYOUTS[layout])
    assert_samples_are_read(dataset_builder, caption_count=2)
