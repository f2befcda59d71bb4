"""A hash of the source code that an extractor from another package depends on.

It covers the entry point's object and every top-level definition that the object refers to, through the
package's own modules. It ignores comments, docstrings, formatting and unrelated definitions, so that those
can change without invalidating a bundle.
"""

import ast
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib.machinery import ModuleSpec
from importlib.metadata import EntryPoint, packages_distributions
from importlib.util import find_spec, resolve_name
from pathlib import Path

from memorability_core.hashing import hash_file, hash_text

_ALL_NAMES = "*"
_get_distributions = cache(packages_distributions)


def _get_bound_name(statement: ast.stmt) -> str | None:
    """Return the name that `statement` defines, or None if it may have any other effect."""
    match statement:
        case ast.FunctionDef(decorator_list=[]) | ast.ClassDef(decorator_list=[]):
            return statement.name
        case ast.Import(names=[alias]) | ast.ImportFrom(names=[alias]) if alias.name != _ALL_NAMES:
            return (alias.asname or alias.name).partition(".")[0]
        case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
            return name
    return None


def _parse_statements(path: Path) -> Iterator[ast.stmt]:
    """Yield the top-level statements of `path`, without docstrings, and with one name in each import."""
    module = ast.parse(path.read_bytes())
    for node in ast.walk(module):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node):
            del node.body[0]
    for statement in module.body:
        if isinstance(statement, ast.Import):
            yield from (ast.Import([alias]) for alias in statement.names)
        elif isinstance(statement, ast.ImportFrom):
            yield from (
                ast.ImportFrom(statement.module, [alias], statement.level) for alias in statement.names
            )
        else:
            yield statement


def _find_references(statement: ast.stmt, spec: ModuleSpec) -> Iterator[tuple[str, str]]:
    """Yield the module and the name of everything that `statement`, in the module `spec`, refers to."""
    for node in ast.walk(statement):
        if isinstance(node, ast.Name):
            yield spec.name, node.id
        elif isinstance(node, ast.Import):
            yield from ((alias.name, _ALL_NAMES) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):  # A relative import outside a package.
                module_name = resolve_name("." * node.level + (node.module or ""), spec.parent)
                for alias in node.names:
                    yield from ((module_name, alias.name), (f"{module_name}.{alias.name}", _ALL_NAMES))


def _find_plugin_module(module_name: str, entry_point: EntryPoint) -> ModuleSpec | None:
    """Return the spec of `module_name` if it is a module of the plugin that defines `entry_point`.

    Return None if it has no file, or belongs to the standard library, memorability or another distribution.
    """
    package_name = module_name.partition(".")[0]
    if package_name != entry_point.module.partition(".")[0]:
        if package_name in sys.stdlib_module_names or package_name.startswith("memorability"):
            return None
        distributions = _get_distributions().get(package_name)
        if distributions and not (entry_point.dist and entry_point.dist.name in distributions):
            return None
    with suppress(ImportError, ValueError):  # `module_name` is an attribute or a missing optional module.
        return spec if (spec := find_spec(module_name)) and spec.has_location else None
    return None


def hash_source(entry_point: EntryPoint) -> str:
    """Return eight hexadecimal digits that hash the source code on which `entry_point` depends."""
    parse_statements = cache(lambda path: list(_parse_statements(path)))
    pending_references = [(entry_point.module, entry_point.attr.partition(".")[0])]
    visited_references: set[tuple[str, str]] = set()
    sources: dict[tuple[str, int], str] = {}  # Keyed by module name and statement index.
    while pending_references:
        if (reference := pending_references.pop()) in visited_references:
            continue
        visited_references.add(reference)
        module_name, name = reference
        if (spec := _find_plugin_module(module_name, entry_point)) is None:
            continue
        if (path := Path(str(spec.origin))).suffix != ".py":  # A compiled module.
            sources[module_name, 0] = hash_file(path)
            continue
        for index, statement in enumerate(parse_statements(path)):
            if name == _ALL_NAMES or _get_bound_name(statement) in (None, name):
                sources[module_name, index] = ast.unparse(statement)
                pending_references += _find_references(statement, spec)
    return hash_text("source", "\n".join(source for _, source in sorted(sources.items())))[:8]
