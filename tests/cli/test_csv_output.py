"""No file name or caption becomes a formula in a spreadsheet."""

import csv
import io
from types import SimpleNamespace

import pytest

from guidecap.cli.formats import OutputFormat, ResultWriter
from guidecap.datasets.origin import hash_text


def format_csv(text, capsys):
    """Return the output for a result whose path, caption and retrieved caption are all `text`."""
    candidate = SimpleNamespace(caption=text, log_probability=-1.5, score=-0.5, confidence=0.25)
    result = SimpleNamespace(image=text, candidates=[candidate], retrieved=[text], out_of_distribution=False)
    ResultWriter(OutputFormat.csv, include_scores=True, explanation_field="retrieved").write_result(
        result, text
    )
    return capsys.readouterr().out


@pytest.mark.parametrize("separator", list("\r\n\t;,"))
def test_cell_with_a_separator_is_quoted(separator, capsys):
    file_name = f"a{separator}=1+1.png"
    output = format_csv(file_name, capsys)
    _, row = csv.reader(io.StringIO(output, newline=""))
    assert row == [
        file_name,
        file_name,
        "1",
        "-1.5",
        "-0.5",
        file_name,
        hash_text(file_name),
        "False",
        "0.25",
    ]
    assert output.count(f'"{file_name}"') == 3


@pytest.mark.parametrize("prefix", ["=", "+", "-", "@", " =", "\t", "\r", "\n"])
def test_cell_with_a_formula_prefix_is_escaped(prefix, capsys):
    assert format_csv(f"{prefix}1.png", capsys).count(f'"\'{prefix}1.png"') == 3
