"""The package's layers import in one direction, and import only the libraries that the project declares."""

import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions

import pytest

from tests.support import CHECKOUT

PACKAGE = CHECKOUT / "posenet"
# A layer may import only itself and those before it.
LAYERS = [
    *("errors", "system", "config", "media", "structures", "models", "losses", "data", "evaluation", "checkpoints"),
    *("inference", "video", "training", "exporting", "experiments", "api", "cli"),
]
HYDRA_LAYERS = ("config", "training", "experiments", "cli")
DEVELOPMENT_EXTRAS = ("dev", "compare")
# Declared libraries' own requirements, whose types and exceptions their interfaces expose.
INDIRECT_MODULES = {"omegaconf", "google"}


def normalize_name(requirement):
    return re.match(r"[\w.-]+", requirement)[0].lower().replace("_", "-")


@pytest.fixture(scope="module")
def allowed_modules():
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    extras = [names for extra, names in project["optional-dependencies"].items() if extra not in DEVELOPMENT_EXTRAS]
    declared = {normalize_name(name) for names in (project["dependencies"], *extras) for name in names}
    installed = {
        module for module, names in packages_distributions().items() if declared & {*map(normalize_name, names)}
    }
    return declared | installed | INDIRECT_MODULES | sys.stdlib_module_names


def list_imports(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{'.' * node.level}{node.module or ''}.{alias.name}" for alias in node.names)


def find_forbidden_imports(source, layer, allowed_modules):
    def is_allowed(root, child="", *_):
        if root == "posenet":
            return child in LAYERS[: LAYERS.index(layer) + 1] or child == "__version__"
        return root in allowed_modules and (root not in ("hydra", "omegaconf") or layer in HYDRA_LAYERS)

    return [name for name in list_imports(source) if not is_allowed(*name.split("."))]


def test_modules_import_only_lower_layers_and_declared_libraries(allowed_modules):
    paths = set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}
    layers = {path: path.relative_to(PACKAGE).parts[0].removesuffix(".py") for path in paths}
    assert set(layers.values()) == set(LAYERS)
    forbidden = {
        path: find_forbidden_imports(path.read_text(), layer, allowed_modules) for path, layer in layers.items()
    }
    assert {path: names for path, names in forbidden.items() if names} == {}


@pytest.mark.parametrize(
    "source",
    [
        "import posenet.unlisted",
        "import posenet",
        "from posenet import training",
        "from posenet.cli.main import run_script",
        "from ..cli import main",
        "import ultralytics",
        "import pytest",
        "from tests.support import CHECKOUT",
        "def load():\n    import hydra",
    ],
)
def test_forbidden_import_is_detected(source, allowed_modules):
    assert find_forbidden_imports(source, "data", allowed_modules)
