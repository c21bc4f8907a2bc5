"""A function with a cut through it. The *head* is what lies in front of the cut, and the *tail* is the rest.

a miss    runs the user's function whole and in order, and hands the variables at the cut to a `Turn`
a hit     runs the tail on those variables
ahead     `warm()` and `threads=` run the head alone
"""

import ast
import functools
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from epochless._calls import following, hook, observation, serving
from epochless._calls.hook import Sites
from epochless._calls.rewrite import OURS
from epochless._code import source, syntax
from epochless._codec import images
from epochless._fast import pipeline as fast
from epochless._fast import pixels
from epochless._plan import draws
from epochless._system.signals import pass_on_interruption

# The names by which made code knows its `Cut`, the module of fast forms, its `Turn`, and the variables of a hit.
CUT, FAST, TURN, STATE = OURS, OURS + "fast", OURS + "turn", OURS + "state"

# Keys among those variables.
RESULT = "return"  # the head has returned early, with this
DEFER = "defer result"  # the sample goes straight into a default batch
IMAGES = "images to pack"  # their names; it is not stored
REFUSAL = "cannot be kept"  # why

_ATOMS = str, bytes, int, float, complex, tuple

Block = list[ast.stmt]


@dataclass(eq=False)
class Cut:
    """The code of one function's halves. No field changes once the planner has returned it."""

    function: types.FunctionType
    arguments: ast.arguments
    skipped: list[ast.AST] = field(default_factory=list)  # the user's statements and expressions that a hit skips
    head_code: Block = field(default_factory=list)
    tail_code: Block = field(default_factory=list)
    whole_code: Block = field(default_factory=list)
    resume_code: Block = field(default_factory=list)  # the tail as it is run
    parts: list[Any] = field(default_factory=list)  # the cuts, readers and fixed steps that the cut lies in
    known: dict[str, Any] = field(default_factory=dict)  # the values that arguments were planned with
    callees: list[tuple[Callable[[], Any], Any]] = field(default_factory=list)  # how each is looked up, and its result
    kept: tuple[str, ...] = ()
    compared: frozenset[str] = frozenset()  # of those, the ones that the tail tests with `is`
    lead_code: Block = field(default_factory=list)  # statements in front of the head that run on every read
    loads_images: bool = True
    images: frozenset[str] = frozenset()  # variables that the tail hands to pipelines with fast steps
    pipelines: dict[str, Any] = field(default_factory=dict)  # those, by name

    def run(self, turn: "Turn", /, *args: Any, **kwargs: Any) -> Any:
        result = self._whole.copy_of(self.function)(*args, **kwargs, **{CUT: self, TURN: turn})
        if turn.has_returned:
            turn.has_returned = False
            turn.reach({RESULT: result})
        return result

    def head(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._head.copy_of(self.function)(*args, **kwargs, **{CUT: self})

    def finish(self, state: dict[str, Any], /, *args: Any, **kwargs: Any) -> Any:
        for name, value in state.items():
            if pixels.kind_in(value):
                state[name] = pixels.unpack(value) if name in self.images else pixels.unpack(value).real()
        is_followed = serving.scope.get() is not None or following.is_worth_it(self._resume_served.__code__)
        resume = self._resume_served if is_followed else self._resume
        return resume(*args, **kwargs, **{CUT: self, STATE: state})

    def keep(self, variables: dict[str, Any]) -> dict[str, Any]:
        state = {name: variables[name] for name in self.kept if name in variables}
        self.load_images(state)
        if packed := self.images & state.keys():
            state[IMAGES] = packed
        if name := next((name for name in self.compared if type(state.get(name)) in _ATOMS), None):
            state[REFUSAL] = f"{name} is tested with `is`, which a copy of it would fail"
        return state

    def load_images(self, variables: dict[str, Any]) -> None:
        """While their files are open, and so that they are decoded only once."""
        for image in images.unloaded_in([variables.get(name) for name in self.kept]) if self.loads_images else ():
            try:
                if type(vars(image).get("load")) is not functools.partial and not images.is_animated(image):
                    image.load()
            except Exception as error:
                pass_on_interruption(error)
                vars(image)["load"] = functools.partial(_raise, error)  # where the user's code would have met it
                if (load := observation.current()) is not None:
                    load.has_failed = True

    @staticmethod
    def skips(manager: Any) -> Any:
        """The context manager of a `with` that a hit does not enter. It must be there only to close something."""
        is_a_file = hasattr(manager, "close") or hasattr(manager, "abort") or hasattr(type(manager), "__aenter__")
        if not (is_a_file or type(manager).__name__ == "closing") and (load := observation.current()) is not None:
            load.context = type(manager).__name__
        return manager

    def within(self) -> Iterator["Cut"]:
        yield self
        for part in self.parts:
            if isinstance(part, Cut):
                yield from part.within()

    @functools.cached_property
    def head_as_read(self) -> Any:
        """It is never run, but its bytecode says what the head reads."""
        return self._as_read(self.head_code)

    @functools.cached_property
    def tail_as_read(self) -> types.FunctionType:
        """With the variables that it is given as its own, or they would be read as globals."""
        given = [syntax.parse(f"del {name}", self.tail_code[0]) for name in self.kept if self.tail_code]
        return self._as_read([*self.tail_code, *given])

    @functools.cached_property
    def filled_first(self) -> set[str]:
        """The attributes and variables that the lead writes, and nothing else does."""
        lead = set(map(ast.dump, self.lead_code))
        rest = [each for each in (*self.head_code, *self.tail_code) if ast.dump(each) not in lead]
        first, later = (draws.reach_of(self._as_read(block), self.known).written for block in (self.lead_code, rest))
        return first - later

    def _as_read(self, block: Block) -> types.FunctionType:
        return source.bound(self._compiled(syntax.copied(block) or [ast.Pass()]), self.function)

    def prepare(self) -> None:
        """So that workers which are forked later need not."""
        self._whole.copy_of(self.function), self._resume, self._resume_served

    @functools.cached_property
    def _whole(self) -> Sites:
        return hook.sites_of(self.function, self._with(TURN), self.whole_code, {FAST: fast})

    @functools.cached_property
    def _head(self) -> Sites:
        end = [syntax.parse(f"return {CUT}.keep(locals())", self.head_code[-1])]
        return hook.sites_of(self.function, self._with(), [*self.head_code, *end], {})

    @functools.cached_property
    def _resume(self) -> types.FunctionType:
        return source.bound(self._compiled(syntax.copied(self.resume_code), STATE), self.function)

    @functools.cached_property
    def _resume_served(self) -> types.FunctionType:
        code = serving.compiled(self.function, self._with(STATE), self.resume_code, {FAST: fast})
        return source.bound(code, self.function)

    def _compiled(self, body: Block, *more: str) -> types.CodeType:
        return source.compiled(self.function, self._with(*more), body, {FAST: fast})

    def _with(self, *more: str) -> ast.arguments:
        """This object is no constant of its code, since the collector could not free such a cycle."""
        arguments = syntax.copied(self.arguments)
        arguments.kwonlyargs += map(ast.arg, (CUT, *more))
        arguments.kw_defaults += [None] * (1 + len(more))
        return arguments


class Turn:
    """One miss, from its start to the cut, which may lie inside calls."""

    def __init__(self, begin: Callable[[], None], reached: Callable[[Any], None]) -> None:
        self.begin, self._reached = begin, reached
        self.has_returned = self._is_off_its_path = False
        self._callers: list[tuple[Cut, str, dict[str, Any]]] = []

    def reach(self, value: Any) -> None:
        for cut, name, variables in reversed(self._callers):
            value = cut.keep(variables | {name: value})
        if not self._is_off_its_path:
            self._reached(value)

    # What made code calls

    def after(self, cut: Cut, value: Any, variables: dict[str, Any]) -> Any:
        self.reach(cut.keep(variables))
        return value

    def enter(self, cut: Cut, name: str, part: Any, /, *args: Any, **kwargs: Any) -> Any:
        """The caller's variables come last, so that they are read after the arguments."""
        self._callers.append((cut, name, dict(kwargs.pop(STATE))))
        try:
            return part.run(self, *args, **kwargs)
        finally:
            self._callers.pop()

    def early(self, value: Any) -> Any:
        self.has_returned = True
        return value

    def strays(self) -> None:
        """Into a handler or a branch that is no part of the head."""
        self._is_off_its_path = True


def _raise(error: Exception) -> None:
    raise error
