"""The packages form layers, and no modules import each other in a circle."""

import ast
import graphlib

from support import ROOT

SOURCE = ROOT / "src" / "epochless"
LAYERS = "_system _store _codec _code _libraries _transfer _watch _fast _files _calls _plan _verify _cache _compat"
LAYERS = [*LAYERS.split(), "_loader", "_api", "_run", "_check"]
OF_THE_CACHE = {"_files", "_calls", "_plan", "_verify", "_cache", "_compat"}


def imports(for_types_too=True):
    """Of each module, the modules of ours that it names anywhere, also inside a function."""
    paths = {".".join(path.relative_to(SOURCE).with_suffix("").parts): path for path in SOURCE.rglob("*.py")}
    paths = {name.removesuffix(".__init__"): path for name, path in paths.items()}
    found = {name: set() for name in paths}
    for name, path in paths.items():
        body = ast.parse(path.read_text()).body
        body = [each for each in body if for_types_too or not ast.unparse(each).startswith("if TYPE_CHECKING")]
        for node in (node for statement in body for node in ast.walk(statement)):
            if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "epochless":
                for alias in node.names:
                    whole, package = (each.partition(".")[2] for each in (f"{node.module}.{alias.name}", node.module))
                    found[name].add(whole if whole in paths else package or "__init__")
    return found


def between_packages():
    pairs = ((name, other) for name, others in imports().items() for other in others)
    return [(name.partition(".")[0], other.partition(".")[0], f"{name} imports {other}") for name, other in pairs]


def test_a_package_imports_only_those_below_it():
    rank = {name: at for at, name in enumerate(LAYERS)}
    assert {path.name for path in SOURCE.glob("_[a-z]*/")} == set(LAYERS)
    assert [text for this, that, text in between_packages() if rank.get(that, 99) > rank.get(this, 99)] == []


def test_the_loader_knows_a_cache_only_through_its_protocol():
    assert [text for this, that, text in between_packages() if this == "_loader" and that in OF_THE_CACHE] == []


def test_no_import_circle():
    found = imports(for_types_too=False)
    assert len(list(graphlib.TopologicalSorter(found).static_order())) == len(found)
