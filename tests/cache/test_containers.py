import collections
import copy
import fractions
import multiprocessing
import pickle
import random
import signal

import numpy as np
import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule
from support import Values, column, shared_bytes, with_workers

from epochless import DataLoader, SharedDict, SharedList
from epochless._system import posix as system

keys = st.sampled_from(
    [0, 1, 1.0, True, 0.5, fractions.Fraction(1, 2), "1", b"1", None, (1, "a"), (1.0, "a"), frozenset([1])]
)
keys |= st.integers(0, 200)
values = st.integers() | st.lists(st.text(max_size=3), max_size=3) | st.integers(0, 200_000).map(bytes)


def outcome(action, mapping):
    try:
        return action(mapping)
    except KeyError:
        return KeyError


class AgainstDict(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.ours, self.model = SharedDict(), {}

    def both(self, action):
        assert outcome(action, self.ours) == outcome(action, self.model)

    @rule(key=keys, value=values, method=st.sampled_from(["__setitem__", "setdefault", "pop", "get"]))
    def with_a_value(self, key, value, method):
        self.both(lambda mapping: getattr(mapping, method)(key, value))

    @rule(key=keys, method=st.sampled_from(["__getitem__", "__delitem__", "__contains__", "pop"]))
    def with_a_key(self, key, method):
        self.both(lambda mapping: getattr(mapping, method)(key))

    @rule(first=st.integers(0, 200))
    def update(self, first):
        self.both(lambda mapping: mapping.update(dict.fromkeys(range(first, first + 40), first)))

    @rule(method=st.sampled_from(["popitem"] * 4 + ["clear", "copy"]))
    def without_arguments(self, method):
        self.both(lambda mapping: getattr(mapping, method)())

    @invariant()
    def same_items_in_the_same_order(self):
        assert (len(self.ours), repr(list(self.ours))) == (len(self.model), repr(list(self.model)))
        assert list(self.ours.values()) == list(self.model.values())


TestAgainstDict = AgainstDict.TestCase
TestAgainstDict.settings = settings(
    max_examples=40, stateful_step_count=40, derandomize=True, deadline=None, database=None
)


def test_space_is_reused():
    before, shared, chance = shared_bytes(), SharedDict(memory="3MB"), random.Random(0)
    shared.update({f"still {index}": bytes([index]) * 1000 for index in range(200)})
    for turn in range(4000):
        key = turn % 10 if turn % 2 else f"brief {turn}"
        shared[key] = bytes(chance.randrange(100_000))
        if not turn % 2:
            del shared[key]
    assert shared_bytes() - before < 2_000_000
    assert all(shared[f"still {index}"] == bytes([index]) * 1000 for index in range(200))


def test_a_full_dict_raises_and_keeps_what_it_has():
    shared = SharedDict({"a": bytes(40_000)}, memory="50kB")
    for key in "a", "b":
        with pytest.raises(MemoryError, match="memory=50 kB"):
            shared[key] = bytes(60_000)
    assert shared == {"a": bytes(40_000)}
    shared["a"] = bytes(45_000)
    assert len(shared["a"]) == 45_000


def test_keys():
    shared = SharedDict({3: "three"})
    assert shared[np.int64(3)] == shared[torch.tensor(3)] == "three"
    for key, message in ([1], "unhashable"), (object(), "identity"):
        with pytest.raises(TypeError, match=message):
            shared[key] = 1


def race(shared, queue, barrier, results, me):
    barrier.wait()
    winners = [shared.setdefault(key, me) for key in range(300)]
    results.put((winners, [key for key in range(300) if queue.pop(key, None) is not None]))


def test_setdefault_and_pop_are_atomic():
    context = multiprocessing.get_context("fork")
    arguments = SharedDict(), SharedDict(dict.fromkeys(range(300), 1)), context.Barrier(4), context.Queue()
    processes = [context.Process(target=race, args=(*arguments, me)) for me in range(4)]
    for process in processes:
        process.start()
    winners, popped = zip(*(arguments[3].get() for _ in processes), strict=True)
    for process in processes:
        process.join()
    assert all(seen == winners[0] for seen in winners)
    assert collections.Counter(key for keys in popped for key in keys) == dict.fromkeys(range(300), 1)


def test_shared_list(start_method):
    shared = SharedList({"id": index} for index in range(1500))
    assert (len(shared), shared[-1], shared[np.int64(3)], shared[2:4]) == (
        1500,
        {"id": 1499},
        {"id": 3},
        [{"id": 2}, {"id": 3}],
    )
    assert list(shared) == [{"id": index} for index in range(1500)]
    assert not list(SharedList([]))
    with pytest.raises(IndexError):
        shared[1500]
    with pytest.raises(TypeError):
        shared[0] = 1
    loader = DataLoader(Values(SharedList(range(9))), 3, **with_workers(1, start_method))
    assert column(loader) == list(range(9))


@pytest.mark.parametrize("make", [SharedDict, lambda: SharedList([1])])
def test_a_pickle_of_a_container_that_is_gone_says_so(make):
    saved = pickle.dumps(make())
    with pytest.raises(RuntimeError, match="only a handle"):
        pickle.loads(saved)


def test_a_deep_copy_is_a_copy():
    shared = SharedDict({1: [1]})
    twin = copy.deepcopy(shared)
    twin[1] = 2
    assert (shared, twin) == ({1: [1]}, {1: 2})


def test_a_signal_handler_may_assign_in_the_middle_of_a_write(monkeypatch):
    def write_then_signal(*arguments):
        write_at(*arguments)
        monkeypatch.undo()
        signal.raise_signal(signal.SIGUSR1)

    shared, write_at = SharedDict({"old": 0}), system.write_at
    previous = signal.signal(signal.SIGUSR1, lambda *_: shared.update(stop=shared["old"] + 1))
    try:
        monkeypatch.setattr(system, "write_at", write_then_signal)
        shared["value"] = "mine"
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert shared == {"old": 0, "value": "mine", "stop": 1}
