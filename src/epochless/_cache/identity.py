"""A source's identity: the 16 bytes under which other processes and later runs find its samples.

It digests the source's attributes and code, then the variables and the further code that loading reads, and then the
plan. A part that is empty adds nothing. On disk it is narrower: only what the cached part needs counts there.
"""

import ast
import functools
import types
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from epochless._cache.needs import Needs
from epochless._cache.options import Options
from epochless._cache.source_tracker import SourceTracker
from epochless._code import code, syntax
from epochless._code import source as source_code
from epochless._code.authors import is_users
from epochless._codec import FORMAT
from epochless._codec.classes import MAIN
from epochless._plan import known
from epochless._plan.cut import Cut
from epochless._plan.plan import Plan
from epochless._plan.readers import KnownReader
from epochless._watch import kinds
from epochless._watch.assignments import is_definition
from epochless._watch.digest import Digester, NotPortable, digest
from epochless._watch.kinds import Kind
from epochless._watch.paths import Path, name_to_exclude
from epochless._watch.readings import Scan
from epochless._watch.traits import files_behind, traits_of
from epochless._watch.variables import Anchor, Filled, Use


@dataclass(frozen=True)
class Identity:
    """Where a source's entries are stored, and what went into that."""

    digest: bytes
    on_disk: bytes  # that of its needs, or for folders one that does not depend on the list of files
    exact: bool = True  # nothing counts only by its type
    handles: Sequence[tuple[Path, Any]] = ()  # in variables, to data that nothing names
    settings: tuple[Any, ...] = ()
    base: bytes = b""  # of those, and of the source's attributes and code
    read: list[tuple[str, bytes]] = field(default_factory=list)  # the variables and the further code
    of_samples: bytes = b""  # of all but the plan
    of_needs: bytes = b""


def identify(source: SourceTracker, plan: Plan, options: Options, length: int, scan: Scan) -> Identity:
    settings = FORMAT, options.version, options.encoded, options.allow_random, length
    digester = Digester(functools.partial(watched_attributes, source), scan, settled=True)
    try:
        base = digest(digester.digest(source.roots) + digest(settings))
    except NotPortable as error:
        raise _refusal(error, type(source.roots.dataset).__name__) from None
    lenient = lenient_digester(source, scan)
    read = sorted(variable_digests(source, lenient).items()) + code_digests(source, lenient, digester.functions)
    identity = digest((base, read)) if read else base
    if any(isinstance(each, KnownReader) and known.transforms_the_image(each.rule) for each in plan.leaves):
        identity = digest((identity, "packed images"))
    of_samples = identity
    identity = digest((identity, "observed")) if plan.uses_entropy else identity  # apart from any that were frozen
    identity = of_needs = digest((identity, plan.digest)) if plan.digest else identity
    # Where no check is made, or a handle counts only by its type, any attribute may be what tells two sources apart.
    needs = source.needs(source.snapshot.graph) if lenient.exact and not options.allow_random else None
    if needs is not None and needs.attributes:
        of_needs = digest(("needs", settings, plan.digest, _Narrow(source, needs, plan, scan).of_the_source()))
    on_disk = of_needs
    if plan.folders is not None and options.storage.keeps_files:
        on_disk = digest(("by file", settings[:-1], read, plan.folders.recipes()))
    return Identity(identity, on_disk, lenient.exact, lenient.handles, settings, base, read, of_samples, of_needs)


class _Narrow(Digester):
    """A dataset counts by the attributes and the methods that are needed, and a function with a cut as far as that."""

    def __init__(self, source: SourceTracker, needs: Needs, plan: Plan, scan: Scan) -> None:
        super().__init__(self._attributes, scan, lenient=True, settled=True)
        self._source, self._needs, self._plan = source, needs, plan
        classes = (type(source.snapshot.graph.nodes[key].value) for key in needs.attributes)
        self._classes = {base for cls in classes for base in cls.__mro__ if is_users(base)}
        self._cuts = [shape for _, shape in plan.shapes if isinstance(shape, Cut)]

    def of_the_source(self) -> tuple[Any, ...]:
        functions = sorted(map(self._of_a_function, self._source.snapshot.graph.code.functions))
        return self.digest(self._source.roots), sorted(variable_digests(self._source, self).items()), functions

    def _attributes(self, value: Any, path: Path) -> dict[str, Any]:
        found = self._needs.attributes.get(id(value))
        return watched_attributes(self._source, value, path) if found is None else found

    def _parts(self, kind: Kind, value: Any, path: Path) -> list[bytes]:
        if not (isinstance(value, type) and value in self._classes):
            return super()._parts(kind, value, path)
        return [code.full_name(base).encode() if is_users(base) else code.code_digest(base) for base in value.__mro__]

    def _of_a_function(self, function: types.FunctionType) -> bytes:
        cuts, heads = (
            [cut for cut in self._cuts if cut.function is function],
            self._plan.heads.get(function, [function]),
        )
        if function in heads or not cuts:
            return self.digest(function)
        tree = source_code.definition_of(function, self._plan.choices.sources)
        assert tree is not None
        last = max(getattr(node, "lineno", 0) for cut in cuts for each in cut.head_code for node in ast.walk(each))
        return self.digest((code.full_name(function), ast.dump(syntax.up_to(tree, last)), kinds.captured(function)))


def masked(key: bytes, mask: int) -> bytes:
    return (int.from_bytes(key, "little") ^ mask).to_bytes(len(key), "little") if mask else key


def lenient_digester(source: SourceTracker, scan: Scan) -> Digester:
    """A variable may hold a lock or a logger without keeping its source out of a folder."""
    return Digester(functools.partial(watched_attributes, source), scan, lenient=True, settled=True)


def variable_digests(source: SourceTracker, digester: Digester) -> dict[str, bytes]:
    """Of the settings and data in globals and classes, by their names."""
    found: dict[str, bytes] = {}
    for variable in source.snapshot.graph.variables.values():
        value = variable.watched
        if isinstance(value, Filled) and value.use is Use.ITERATOR and files_behind(value.value) is not None:
            value = value.value
        if variable.kind is not Anchor.OBJECT and not (is_definition(variable) or isinstance(value, Filled)):
            module = variable.anchor.get("__name__") if variable.kind is Anchor.GLOBALS else variable.anchor.__module__
            name = f"{variable.path} in {MAIN[0] if module in MAIN else module}"
            found[name] = found.get(name, b"") + digester.digest(value, variable.path)
    return found


def code_digests(source: SourceTracker, digester: Digester, covered: Iterable[Any]) -> list[tuple[str, bytes]]:
    """Of the user's functions that loading reaches beyond those `covered`, such as helpers in other modules."""
    functions = source.snapshot.graph.code.functions.keys() - set(covered) - digester.functions
    return sorted((code.full_name(function), digester.digest(function)) for function in functions)


def watched_attributes(source: SourceTracker, value: Any, path: Path) -> dict[str, Any]:
    graph = source.snapshot.graph
    if id(value) in graph.anchors:
        return {".".join(each.steps): each.watched for each in graph.variables.values() if each.anchor is value}
    if (node := graph.nodes.get(id(value))) is not None and node.attributes is not None:
        return node.attributes
    return source.attributes(value, path, traits_of(type(value)).visible(kinds.attributes(value)))


def _refusal(error: NotPortable, label: str) -> TypeError:
    name = name_to_exclude(error.path)
    if not name:
        return TypeError(f"version= must be a plain value, such as text or a number: {error}.")
    name = name.partition(".")[0] if error.too_deep else name
    return TypeError(
        f"The attribute {name} of {label} holds {error.what}, which means nothing to another run, so name=, "
        "directory= and remote= cannot tell whose samples they hold. If it does not affect the samples, pass "
        f'ignore=["{name}"]. If it does, ignore it and describe it in version=.'
    )
