"""Write an HTML page with the scores, the training curves and the caption of each image."""

import csv
from pathlib import Path

import numpy as np
from pyarrow import parquet

from guidecap.base import paths
from guidecap.base.files import read_json
from guidecap.base.progress import log_message
from guidecap.reporting.params import ReportParams
from guidecap.reporting.report import ReportData, render_report_page
from guidecap.reporting.thumbnails import read_image_files
from guidecap.scoring import record
from guidecap.scoring.confidence import Calibration


def main(params: ReportParams) -> None:
    scored_images = record.load_images(record.get_images_path(params.split).read_bytes())
    image_ids = [str(image.image_id) for image in scored_images]
    image_files = read_image_files(paths.IMAGES.read_bytes(), Path())
    caption_texts = parquet.ParquetFile(paths.CAPTIONS).read(["text"])["text"].to_pylist()
    retrieved_indices = dict(zip(image_files, np.load(paths.RETRIEVED), strict=True))
    retrieved_captions = {
        image_id: [caption_texts[index] for index in retrieved_indices[image_id]] for image_id in image_ids
    }
    curve_rows = csv.DictReader((paths.METRICS / "curves.csv").read_text().splitlines())
    evidence = read_json(paths.CONFIDENCE_INPUTS)[params.split]
    confidences = map(Calibration.load(paths.CALIBRATION), evidence)
    attention_maps = read_json(paths.ATTENTION)[params.split] if paths.ATTENTION.exists() else []

    report_data = ReportData(
        params.split,
        scored_images,
        image_files,
        retrieved_captions=retrieved_captions,
        confidences=dict(zip(image_ids, confidences, strict=True)),
        calibration_evidence=evidence if params.split == "val" else (),
        curves=[{column: float(value) for column, value in row.items()} for row in curve_rows],
        model=read_json(paths.MODEL / "model.json"),
        train=read_json(paths.METRICS / "train.json"),
        captions=read_json(paths.METRICS / "captions.json"),
        scores=read_json(paths.METRICS / "scores.json"),
        intervals=read_json(record.INTERVALS_PATH),
        baselines=read_json(paths.METRICS / "baselines.json")[params.split],
        baseline_captions=read_json(record.BASELINES_PATH)[params.split]["captions"],
        keywords=read_json(record.KEYWORDS_PATH)[params.split],
        attention_maps=dict(zip(image_ids, attention_maps, strict=False)),
    )
    paths.REPORT.write_bytes(render_report_page(report_data))
    log_message(f"report: open {paths.REPORT} in a browser.")
