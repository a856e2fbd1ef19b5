from guidecap.scoring.table import format_table


def test_table_aligns_cells_without_reformatting_them():
    rows = [["", "score", ""], [" 007", "+1.50", "1e3"], ["a|b", "0.100", ""]]
    assert format_table(rows).split("\n") == ["      score", " 007  +1.50  1e3", "a|b   0.100"]


def test_control_characters_are_escaped_before_alignment():
    rows = [["\x01", "1"], ["a\nb", "22"]]
    assert format_table(rows).split("\n") == [r"\x01   1", r"a\nb  22"]
