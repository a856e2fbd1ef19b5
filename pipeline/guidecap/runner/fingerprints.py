"""Code fingerprints: a hash of the code that a stage runs, which DVC tracks as a dependency of the stage.

A fingerprint covers the syntax trees of the modules that the stage imports, directly or transitively. It does
not depend on comments, docstrings, formatting, the Python version or the installation directory.
"""

import ast
import hashlib
import itertools
import posixpath
from collections.abc import Collection, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from guidecap.base import paths
from guidecap.base.errors import UserError
from guidecap.base.files import read_yaml
from guidecap.base.legacy_defaults import select_legacy_defaults
from guidecap.base.nested_keys import flatten_mapping

# File contents by relative path, such as guidecap/base/files.py, stages/train.py and decoders/gru.py.
type Sources = Mapping[str, bytes]

# This module imports a model file dynamically, so its syntax tree does not show that import.
MODEL_LOADER_FILE = "guidecap/decoders/architecture.py"
FEATURE_EXTRACTION_FILE = "guidecap/images/extraction.py"


class _ParsedSource(NamedTuple):
    digest: str
    import_candidates: list[str]  # every path that one of the file's imports could resolve to


def read_library_sources() -> dict[str, bytes]:
    """Read the guidecap package and the stages."""
    return _read_directory(paths.PACKAGE) | _read_directory(paths.BUNDLE / "stages")


def read_workspace_sources() -> Sources:
    """Read the library sources and the project's custom decoders."""
    return read_library_sources() | _read_directory(paths.DECODERS)


def write_stage_fingerprints(params: Mapping[str, Any], sources: Sources) -> None:
    """Write the fingerprint of each stage that depends on one (not `check` or a custom stage)."""
    paths.CODE.mkdir(parents=True, exist_ok=True)
    for stage_name, definition in read_yaml(Path("dvc.yaml"))["stages"].items():
        fingerprint_file = paths.CODE / stage_name
        if fingerprint_file.as_posix() in definition.get("deps", []):
            fingerprint_file.write_text(compute_stage_fingerprint(stage_name, params, sources))


def compute_stage_fingerprint(stage_name: str, params: Mapping[str, Any], sources: Sources) -> str:
    """Return the fingerprint of a stage. `params` is the content of params.yaml, which selects the model."""
    files = find_import_closure([f"stages/{stage_name}.py"], sources)
    _require_files([MODEL_LOADER_FILE], sources)
    if MODEL_LOADER_FILE in files:
        model_name = flatten_mapping(params).get(f"decoders.{params.get('decoder')}.model")
        model_file = resolve_model_file(model_name, sources)
        if model_file in sources:  # the check stage rejects an unknown model
            files.add(model_file)
    fingerprint = compute_fingerprint(files, sources)
    # DVC cannot track the optional `legacy_defaults` section as a parameter, so it is tracked here.
    if legacy_values := select_legacy_defaults(params, stage_name):
        fingerprint += repr(sorted(legacy_values.items()))
    return fingerprint


def compute_embedding_fingerprint() -> str:
    """Return the code component of the feature store's key, shared by all stages that embed images."""
    return compute_fingerprint([FEATURE_EXTRACTION_FILE], read_library_sources())


def resolve_model_file(model_name: object, sources: Sources) -> str:
    """Return the path of the custom model `model_name` if it exists, otherwise of the built-in one."""
    custom_file = f"decoders/{model_name}.py"
    return custom_file if custom_file in sources else f"guidecap/decoders/models/{model_name}.py"


def compute_fingerprint(root_files: Collection[str], sources: Sources) -> str:
    """Hash `root_files` and everything that they import."""
    files = sorted(find_import_closure(root_files, sources))
    digests = [(file, _parse_source(file, sources[file]).digest) for file in files]
    return hashlib.sha256(repr(digests).encode()).hexdigest()


def find_import_closure(root_files: Collection[str], sources: Sources) -> set[str]:
    """Return `root_files` and their transitive imports. A module also depends on a sibling `templates/`."""
    _require_files(root_files, sources)
    template_files = [file for file in sources if "/templates/" in file]
    closure: set[str] = set()
    pending_files = list(root_files)
    while pending_files:
        file = pending_files.pop()
        if file not in sources or file in closure:
            continue
        closure.add(file)
        pending_files += _parse_source(file, sources[file]).import_candidates
        pending_files += (f"{package.as_posix()}/__init__.py" for package in Path(file).parents)
        template_directory = f"{posixpath.dirname(file)}/templates/"
        pending_files += (template for template in template_files if template.startswith(template_directory))
    return closure


def _read_directory(directory: Path) -> dict[str, bytes]:
    """Return the content of each file under `directory`, by its path relative to the parent directory."""
    sources = {}
    for file in filter(Path.is_file, directory.rglob("*")):
        relative_path = file.relative_to(directory.parent)
        is_ignored = any(map(paths.is_ignored_name, relative_path.parts))
        if not is_ignored and not relative_path.is_relative_to("guidecap/bundle"):
            sources[relative_path.as_posix()] = file.read_bytes()
    return sources


def _require_files(root_files: Collection[str], sources: Sources) -> None:
    """Reject a missing root: it would hash as empty, and changes to its code would then rerun nothing."""
    for file in root_files:
        if file not in sources:
            raise UserError(
                "this fingerprint root does not exist",
                location=file,
                hint="Restore the file, or update its name.",
            )


@cache
def _parse_source(file: str, source: bytes) -> _ParsedSource:
    if not file.endswith(".py"):
        return _ParsedSource(hashlib.sha256(source.replace(b"\r\n", b"\n")).hexdigest(), [])
    try:
        tree = ast.parse(source)
    except SyntaxError as error:
        raise UserError(error.msg, location=f"{file}, line {error.lineno}") from None
    tree.body = [statement for statement in tree.body if not _is_type_checking_block(statement)]
    import_candidates = []
    for imported_name in _iter_imported_names(tree, file):
        for module_path in itertools.accumulate(imported_name.split("."), posixpath.join):
            import_candidates += [f"{module_path}.py", f"{module_path}/__init__.py"]
    digest = hashlib.sha256(ascii(_normalize_tree(tree)).encode()).hexdigest()
    return _ParsedSource(digest, import_candidates)


def _iter_imported_names(tree: ast.Module, file: str) -> Iterator[str]:
    """Yield the absolute dotted name of each module or attribute that `tree` imports."""
    package_parts = file.split("/")[:-1]
    for node in _walk_statements(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module_parts = package_parts[: len(package_parts) + 1 - node.level] if node.level else []
            if node.module:
                module_parts.append(node.module)
            module_name = ".".join(module_parts)
            yield from (f"{module_name}.{alias.name}" for alias in node.names)


def _walk_statements(node: ast.AST) -> Iterator[ast.AST]:
    """Traverse like `ast.walk`, but skip expressions, which contain most nodes and no import."""
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.expr):
            yield child
            yield from _walk_statements(child)


def _normalize_tree(node: Any) -> Any:
    """Convert `node` to built-in containers. Unlike `ast.dump`, this is stable when Python adds a field."""
    if isinstance(node, list):
        return [_normalize_tree(item) for item in node if not _is_docstring(item)]
    if isinstance(node, ast.AST):
        # An optional field defaults to None, [] or 0 (`is_lazy` in 3.15). A literal's value is never omitted.
        is_literal = isinstance(node, ast.Constant | ast.MatchSingleton)
        defaults: tuple[object, ...] = (None,) if is_literal else (None, [], 0)
        fields = {
            name: _normalize_tree(value) for name, value in ast.iter_fields(node) if value not in defaults
        }
        return type(node).__name__, fields
    return node


def _is_type_checking_block(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and ast.unparse(statement.test) == "TYPE_CHECKING"


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
