"""No import cycles between the package's files. import-linter checks only the layers of its subpackages."""

import ast
from graphlib import CycleError, TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

import splatkin


class ImportGraph:
    """The imports between the modules in `package_directory`, including those in functions and under `TYPE_CHECKING`.

    A name from an `__init__.py` depends on that file, and through it on everything that it imports. A name from a lazy
    `__init__.pyi` depends only on the module that defines it.
    """

    def __init__(self, package_directory):
        self._trees = {}
        self._lazy_exports = {}  # By (package, name): the (module, name) that it is imported from.
        self._packages = set()
        for path in [*package_directory.rglob("*.py"), *package_directory.rglob("__init__.pyi")]:
            module = ".".join(path.relative_to(package_directory.parent).with_suffix("").parts)
            if path.stem == "__init__":
                module = module.removesuffix(".__init__")
                self._packages.add(module)
            tree = ast.parse(path.read_text(encoding="utf-8"))
            if path.suffix == ".pyi":
                for source, name, local_name in self._iter_from_imports(module, tree.body):
                    self._lazy_exports[module, local_name] = source, name
            else:
                self._trees[module] = tree

    def find_cycle(self):
        """Return the modules of one cycle, with the first repeated at the end, or an empty list if there is none."""
        try:
            TopologicalSorter({module: self._find_dependencies(module) for module in self._trees}).prepare()
        except CycleError as error:
            return error.args[1][::-1]
        return []

    def _iter_from_imports(self, module, nodes):
        """Yield the absolute source module, the name and the local name of each `from` import in `nodes`."""
        package = module if module in self._packages else module.rpartition(".")[0]
        for node in nodes:
            if isinstance(node, ast.ImportFrom):
                source = resolve_name("." * node.level + (node.module or ""), package)
                for alias in node.names:
                    yield source, alias.name, alias.asname or alias.name

    def _find_dependencies(self, module):
        nodes = list(ast.walk(self._trees[module]))
        dependencies = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
        for source, name, _ in self._iter_from_imports(module, nodes):
            dependencies.add(self._resolve_name(source, name))
        for node in nodes:  # `splatkin.create`, after `import splatkin`
            if isinstance(node, ast.Attribute) and (package := ast.unparse(node.value)) in dependencies:
                dependencies.add(self._resolve_name(package, node.attr))
        return (dependencies & self._trees.keys()) - {module}

    def _resolve_name(self, module, name):
        """Return the module that `from module import name` depends on."""
        if f"{module}.{name}" in self._trees:
            return f"{module}.{name}"
        if (module, name) in self._lazy_exports:
            return self._resolve_name(*self._lazy_exports[module, name])
        return module


def test_package_has_no_import_cycle():
    cycle = ImportGraph(Path(splatkin.__file__).parent).find_cycle()
    assert not cycle, " -> ".join(cycle)


@pytest.mark.parametrize(
    ("sources", "expected_modules"),
    [
        pytest.param({"b.py": "B = 1"}, set(), id="acyclic"),
        pytest.param({"b.py": "import demo.a"}, {"demo.a", "demo.b"}, id="direct"),
        pytest.param({"b.py": "def load():\n    from . import a"}, {"demo.a", "demo.b"}, id="function-level"),
        pytest.param(
            {"b.py": "from demo import A", "__init__.py": "from demo.a import A"},
            {"demo", "demo.a", "demo.b"},
            id="re-export",
        ),
        pytest.param(
            {"b.py": "from demo import A", "__init__.pyi": "from .a import A as A"},
            {"demo.a", "demo.b"},
            id="lazy re-export",
        ),
        pytest.param(
            {"b.py": "import demo\ndemo.A", "__init__.pyi": "from .a import A as A"},
            {"demo.a", "demo.b"},
            id="lazy attribute",
        ),
        pytest.param(
            {"b.py": "from demo import C", "c.py": "", "__init__.pyi": "from .a import A\nfrom .c import C"},
            set(),
            id="unrelated lazy re-export",
        ),
    ],
)
def test_find_cycle_follows_every_kind_of_import(tmp_path, sources, expected_modules):
    package_directory = tmp_path / "demo"
    package_directory.mkdir()
    for name, source in ({"__init__.py": "", "a.py": "from demo.b import B"} | sources).items():
        (package_directory / name).write_text(source)
    assert set(ImportGraph(package_directory).find_cycle()) == expected_modules
