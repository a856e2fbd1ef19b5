"""Which source changes alter a fingerprint, and which do not."""

import ast

import pytest

from guidecap.base.errors import UserError
from guidecap.runner.fingerprints import compute_fingerprint

SOURCES = {
    "stages/a.py": b"from p import b\ndef main():\n    from p.sub.c import x\n    return f'{x!r:>{b}}'\n",
    "p/__init__.py": b"if TYPE_CHECKING:\n    import p.unused\n",
    "p/b.py": b"x = 1",
    "p/sub/c.py": b"from ..d import y",
    "p/sub/templates/page.html": b"<p>\n",
    "p/d.py": b"def f():\n    'A docstring.'\n    return 'a'\n",
    "p/unused.py": b"",
}


def compute_fingerprint_with(changes):
    return compute_fingerprint(["stages/a.py"], SOURCES | changes)


@pytest.mark.parametrize("file", sorted(set(SOURCES) - {"p/unused.py"}))
def test_fingerprint_changes_with_each_imported_file(file):
    assert compute_fingerprint_with({file: SOURCES[file] + b"\nz = 0\n"}) != compute_fingerprint_with({})


@pytest.mark.parametrize(
    "changes",
    [
        {"p/unused.py": b"not Python"},
        {"p/d.py": b'# new\r\ndef f( ):\r\n\t"""Another docstring."""\r\n\treturn ("a")  # comment\r\n'},
        {"p/sub/templates/page.html": b"<p>\r\n"},
    ],
)
def test_fingerprint_ignores_formatting_comments_and_unimported_files(changes):
    assert compute_fingerprint_with(changes) == compute_fingerprint_with({})


@pytest.mark.parametrize(
    "source",
    [
        "try:\n pass\nexcept OSError:\n import p.unused",
        "class A:\n def f(self):\n  with x:\n   import p.unused",
        "match x:\n case 1:\n  import p.unused",
        "for x in y:\n pass\nelse:\n import p.unused",
    ],
)
def test_import_is_found_in_nested_statements(source):
    changes = {"p/b.py": source.encode()}
    assert compute_fingerprint_with(changes | {"p/unused.py": b"z = 0"}) != compute_fingerprint_with(changes)


def test_literals_that_compare_equal_have_distinct_fingerprints():
    values = [b"0", b"0.0", b"False", b"None", b"''", b"b''", b"[]", b"()"]
    assert len({compute_fingerprint_with({"p/b.py": b"x = " + value}) for value in values}) == len(values)


def test_fingerprint_is_stable_across_python_versions():
    assert compute_fingerprint_with({})[:12] == "0cad67bd416f"


@pytest.mark.parametrize(("is_lazy", "is_unchanged"), [(0, True), (1, False)])
def test_ast_field_of_later_python_counts_only_when_set(monkeypatch, is_lazy, is_unchanged):
    expected = compute_fingerprint_with({"p/b.py": b"import os"})
    monkeypatch.setattr(ast.Import, "_fields", ("names", "is_lazy"))
    monkeypatch.setattr(ast.Import, "is_lazy", is_lazy, raising=False)
    assert (
        compute_fingerprint_with({"p/b.py": b"import os  # parsed again, %d" % is_lazy}) == expected
    ) == is_unchanged


def test_missing_root_is_an_error():
    with pytest.raises(UserError, match=r"p/moved\.py"):
        compute_fingerprint(["stages/a.py", "p/moved.py"], SOURCES)


def test_syntax_error_names_file_and_line():
    with pytest.raises(UserError, match=r"p/b\.py, line 2"):
        compute_fingerprint_with({"p/b.py": b"x = 1\ny = = 2"})
