"""Code that runs under the hook does what it does without it, on every Python."""

import asyncio
import functools
import importlib
import inspect
import sys

import pytest
from support import write_script

from epochless import cached
from epochless._calls import hook

ORDER = []


def note(value):
    ORDER.append(value)
    return value


def order_of_evaluation(index):
    table = {note("key"): note(1)}
    note(table)[note("key")] += note(2)
    del note(dict(table))[note("key")]
    return note(max)(note(1), *note([2]), key=note(abs), **note({})), note([1, 2, 3])[note(0) : note(2)]


def scopes(index):
    total = 0

    def add(value, *, twice=False):
        nonlocal total
        total += value * (1 + twice)

    class Inner:
        doubled = [note(each) * 2 for each in range(2)]  # noqa: RUF012

    [add(last := each, twice=True) for each in range(3)]
    return (
        total,
        last,
        Inner.doubled,
        sorted(locals().keys() & {"total", "add", "index"}),
        f"{note(index)!r:>{note(4)}}",
    )


def control(index):
    def numbers():
        try:
            yield from map(note, range(3))
        finally:
            note("closed")

    async def later():
        await asyncio.sleep(0)
        return note(index)

    match note({"a": [1, 2]}):
        case {"a": [first, *_]} if note(first):
            found = next(numbers())
    try:
        raise KeyError(1)
    except KeyError as error:
        cause = repr(error), sys.exc_info()[0]
    return found, cause, asyncio.run(later())


def frames(index):
    def inner():
        return inspect.currentframe().f_back.f_code.co_name, sys._getframe().f_lineno

    return inner(), functools.partial(inner)(), inner.__name__


class Parent:
    def value(self, index):
        return note(index)


class Child(Parent):
    __private = 5

    def value(self, index):
        return super().value(index) + self.__private, __class__.__name__


class Calls:
    def __init__(self, function):
        self.function = function

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.function(index)


@pytest.mark.parametrize("function", [order_of_evaluation, scopes, control, frames, Child().value, lambda at: note(at)])
def test_the_same_result_in_the_same_order(function):
    assert hook.can_follow(getattr(function, "__func__", function))
    outcomes = []
    for source in Calls(function), cached(Calls(function), allow_random=True):
        ORDER.clear()
        outcomes.append((source[1], repr(ORDER)))
    assert outcomes[0] == outcomes[1]


def test_source_that_is_not_the_running_code_is_not_used(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    write_script(tmp_path, "def load(index):\n    return abs(index) + 1\n", "edited_later.py")
    module = importlib.import_module("edited_later")
    write_script(tmp_path, "def load(index):\n    return abs(index) + 200\n", "edited_later.py")
    try:
        assert (hook.can_follow(module.load), cached(Calls(module.load))[1]) == (False, 2)
    finally:
        del sys.modules["edited_later"]


def test_a_method_that_is_replaced_is_followed_anew(monkeypatch):
    assert cached(Calls(abs))[1] == 1
    monkeypatch.setattr(Calls, "__getitem__", lambda self, index: -index)
    assert cached(Calls(abs))[1] == -1
