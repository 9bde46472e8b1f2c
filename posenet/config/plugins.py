"""Importing custom components and hashing their source. A module named by a stored file is never imported."""

import ast
import hashlib
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Sequence
from functools import partial
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any, NamedTuple

from posenet.errors import UserError

INSTALL_DIRECTORIES = ("site-packages", "dist-packages")


class ModuleSource(NamedTuple):
    spec: ModuleSpec  # a reload replaces it
    source_hash: str
    module_names: list[str]  # of all the files that are hashed


imported_plugins: set[str] = set()  # the module names that the current command's plugins= gave
_sources: dict[str, ModuleSource] = {}  # as first hashed: a later edit does not change the code that runs


def import_plugins(plugins: Sequence[str] | str) -> None:
    """Import each Python file or installed module, which adds its components to the registries."""
    imported_plugins.clear()
    for plugin in map(str, [plugins] if isinstance(plugins, str) else plugins):
        path = Path(plugin).expanduser().resolve()
        is_file = plugin.endswith(".py")
        if is_file and str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))
        name = path.stem if is_file else plugin
        _unload_if_edited(name)
        try:
            module = importlib.import_module(name)
        except ModuleNotFoundError as error:
            raise UserError(f"plugins={plugin} cannot be imported: {error}. Pass a .py file or a module.") from error
        if is_file and Path(module.__file__ or "").resolve() != path:
            raise UserError(f"plugins={plugin} is missing, or another module is named {name}. Check or rename it.")
        imported_plugins.add(name)
        for module_name in _sources[name].module_names if hash_module(name) else ():
            hash_module(module_name)


def _unload_if_edited(name: str) -> None:
    """Remove an edited plugin from `sys.modules`, so that the next call in a notebook imports the new code."""
    if (source := _sources.get(name)) and _read_source(source.spec).source_hash != source.source_hash:
        for module_name in source.module_names:
            sys.modules.pop(module_name, None)


def get_defining_module(factory: Callable[..., Any]) -> str:
    return get_defining_module(factory.func) if isinstance(factory, partial) else factory.__module__ or ""


def hash_module(name: str) -> str | None:
    """Return the hash of an imported module's source, or None for posenet, torch and modules without a source file."""
    spec = getattr(sys.modules.get(name), "__spec__", None)
    if name.partition(".")[0] in ("posenet", "torch") or not spec or not (spec.origin or "").endswith(".py"):
        return None
    if name not in _sources or _sources[name].spec is not spec:
        _sources[name] = _read_source(spec)
    return _sources[name].source_hash


def hash_definition(factory: Callable[..., Any]) -> str:
    """Hash the functions of a factory defined in a script or a notebook, without the surrounding code."""
    classes = factory.__mro__ if inspect.isclass(factory) else ()
    members = [factory, *(item for cls in classes if cls.__module__ == "__main__" for item in vars(cls).values())]
    digest = hashlib.sha256()
    for function in filter(inspect.isfunction, members):
        try:
            digest.update(inspect.getsource(function).encode())
        except OSError:  # it came from exec() or standard input
            code = function.__code__
            digest.update(
                code.co_code + ascii([value for value in code.co_consts if not inspect.iscode(value)]).encode()
            )
    return digest.hexdigest()[:16]


def _read_source(spec: ModuleSpec) -> ModuleSource:
    """Hash a module and all that it imports from its package or directory, ignoring comments and formatting."""
    origin = Path(spec.origin or "")
    root = origin.parents[spec.name.count(".") + (origin.name == "__init__.py")]
    plugin_package = spec.name.partition(".")[0]
    texts, pending_names = dict[str, str](), [spec.name]
    while pending_names:
        name = pending_names.pop()
        package, stem = name.partition(".")[0], root.joinpath(*name.split("."))
        is_library = package == "posenet" or (root.name in INSTALL_DIRECTORIES and package != plugin_package)
        path = next(filter(Path.is_file, (stem / "__init__.py", Path(f"{stem}.py"))), None)
        if path and name not in texts and not is_library:
            try:
                tree = ast.parse(path.read_bytes(), path)
            except SyntaxError as error:
                raise UserError(f"The plugin file {path} has a syntax error: {error}.") from error
            texts[name] = ast.unparse(tree)
            pending_names += _list_imports(tree, name if path.stem == "__init__" else name.rpartition(".")[0])
    return ModuleSource(spec, hashlib.sha256(ascii(sorted(texts.values())).encode()).hexdigest()[:16], list(texts))


def _list_imports(tree: ast.Module, package: str) -> list[str]:
    """Return absolute names. Those of `from MODULE import NAME` include MODULE.NAME, which may be a submodule."""
    names = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.level <= len(package.split(".")) * bool(package):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names += [module, *(f"{module}.{alias.name}" for alias in node.names)]
    return names
