"""Imports point one way: down the layers, and without a cycle inside a package."""

import ast
import tomllib
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import ageflow

PACKAGE = Path(ageflow.__file__).parent
LAYERS = [
    *[
        "errors",
        "registry",
        "config",
        "plugins",
        "utils",
        "linalg",
        "geometry",
        "data",
        "subspaces",
    ],
    *["appearance", "features", "estimators", "locate", "video", "inference", "model", "exporting"],
    *["validation", "metrics", "training", "evaluation", "rendering", "render", "reporting"],
    *["experiments", "cli"],
]
# The lowest layer that may import each of these slow libraries.
LIBRARY_LAYERS = {
    "lightning": "training",
    "hydra": "training",
    "omegaconf": "training",
    "matplotlib": "reporting",
}
MODULE_PATHS = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}


def list_imports(module):
    """Yield each module that `module` imports, also in functions and under `TYPE_CHECKING`."""
    for node in ast.walk(ast.parse(MODULE_PATHS[module].read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                yield submodule if submodule in MODULE_PATHS else node.module


def get_layer(module):
    library, *parts = module.split(".")
    return parts[0] if library == "ageflow" and parts else LIBRARY_LAYERS.get(library, LAYERS[0])


def test_every_module_belongs_to_a_layer():
    assert {get_layer(module) for module in MODULE_PATHS} == {*LAYERS, "__main__"}


@pytest.mark.parametrize("layer", LAYERS)
def test_layer_imports_no_higher_layer(layer):
    allowed = LAYERS[: LAYERS.index(layer) + 1]
    violations = [
        (module, imported)
        for module in MODULE_PATHS
        if module != "ageflow" and get_layer(module) == layer
        for imported in list_imports(module)
        if get_layer(imported) not in allowed
    ]
    assert violations == []


def test_import_graph_is_acyclic():
    # The root package imports nothing until one of its names is used.
    modules = MODULE_PATHS.keys() - {"ageflow"}
    graph = {module: modules.intersection(list_imports(module)) for module in modules}
    assert set(TopologicalSorter(graph).static_order()) == modules


def test_wheel_lists_every_package():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())
    packages = {module for module, path in MODULE_PATHS.items() if path.name == "__init__.py"}
    assert set(project["tool"]["setuptools"]["packages"]) == packages | {"ageflow.conf"}
