import functools
import multiprocessing
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from support import column, run_python, with_workers, write_script

from epochless import DataLoader, EpochlessWarning, memoize


def test_one_call_however_it_is_spelled():
    @memoize
    def function(x, y=2, **more):
        return x, y

    assert function(1) == function(x=1) == function(1, 2) == function(y=2, x=1) == (1, 2)
    assert function(1, a=1, b=2) == function(1, b=2, a=1)
    assert (function.cache_info().misses, function.cache_info().hits) == (2, 4)
    assert function(1, 2.0) == (1, 2.0)
    assert isinstance(function(1, 2.0)[1], float)
    with pytest.raises(TypeError, match="missing"):
        function()


def test_arguments_are_told_apart_by_value_and_type():
    def arguments():
        return [
            *(1, True, 1.0, "1", b"1", None, 0.0, -0.0, [1], (1,), {1}, [[1], 2], [1, [2]], {"a": 1}, {"a": 2}),
            *(Path("a"), "a", np.array([1]), np.array([1.0]), np.array([[1]]), np.array([2]), np.int32(1)),
            *(torch.tensor([1]), torch.tensor([2]), torch.eye(2).t(), list(range(50)), [*range(49), 49.0]),
        ]

    describe = memoize(lambda value: repr(value))
    for _ in range(2):
        assert [describe(value) for value in arguments()] == [repr(value) for value in arguments()]
    assert describe.cache_info().misses == describe.cache_info().hits == len(arguments())


def test_closures_are_kept_apart():
    def make(table):
        return memoize(lambda key: table[key])

    first, second = {}, {}
    one, other = make(first), make(second)
    first[0], second[0] = "one", "other"
    assert (one(0), other(0), one(0)) == ("one", "other", "one")


def test_a_method_needs_a_key():
    with pytest.raises(TypeError, match=r"@memoize\(key=lambda self"):

        class Refused:
            @memoize
            def load(self, index):
                return index

    class Scaled:
        def __init__(self, scale):
            self.scale, self.lock = scale, threading.Lock()

        @memoize(key=lambda self, index: (self.scale, index))
        def load(self, index):
            return index * self.scale

    assert [Scaled(2).load(3), Scaled(2).load(3), Scaled(5).load(3)] == [6, 6, 15]
    assert Scaled(1).load.cache_info().hits == 1
    with pytest.raises(TypeError, match="key="):
        memoize(Scaled(1).__init__)


def test_recursion_and_clearing():
    @memoize
    def fibonacci(n):
        """Doc."""
        return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

    assert (fibonacci(60), fibonacci.cache_info().misses) == (1548008755920, 61)
    assert (fibonacci.__name__, fibonacci.__doc__, fibonacci.__wrapped__(1)) == ("fibonacci", "Doc.", 1)
    fibonacci.cache_clear()
    assert vars(fibonacci.cache_info()) == {"hits": 0, "misses": 0, "entries": 0, "bytes": 0, "checks": 0}
    assert (fibonacci(2), fibonacci.cache_info().misses) == (1, 3)


def test_exceptions_are_not_cached():
    outcomes = [ValueError("first"), 5]

    @memoize
    def flaky():
        if isinstance(outcome := outcomes.pop(0), Exception):
            raise outcome
        return outcome

    with pytest.raises(ValueError, match="first"):
        flaky()
    assert flaky() == flaky() == 5


def test_bad_input():
    with pytest.raises(TypeError, match=r"on lock.*key="):
        memoize(lambda lock: 1)(threading.Lock())
    with pytest.raises(TypeError, match="random generator"):
        memoize(lambda rng: 1)(np.random.default_rng(0))
    with pytest.raises(TypeError, match="Options are named"):
        memoize("8GB")
    with pytest.raises(TypeError, match="yields"):
        memoize(lambda: (yield))
    assert memoize(functools.partial(pow, 2))(3) == memoize(pow)(2, 3) == 8


def test_a_local_function_travels_to_workers(start_method, log):
    @memoize
    def square(n):
        log.add(n)
        return n * n if n < 2 else square(n - 1) + 2 * n - 1

    class Squares:
        def __len__(self):
            return 6

        def __getitem__(self, index):
            return (square(index),)

    assert column(DataLoader(Squares(), **with_workers(1, start_method))) == [0, 1, 4, 9, 16, 25]
    assert (square(5), set(log.counts().values())) == (25, {1})


@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
def test_a_function_of_the_main_script_is_shared_within_its_program_only(method, tmp_path):
    script = write_script(
        tmp_path,
        """
        import multiprocessing, subprocess, sys
        from epochless import memoize

        @memoize
        def owner():
            return multiprocessing.current_process().name + sys.argv[2]

        def report():
            print(owner(), flush=True)

        if __name__ == "__main__":
            report()
            if sys.argv[2] == "-first":
                child = multiprocessing.get_context(sys.argv[1]).Process(target=report)
                child.start()
                child.join()
                if sys.argv[1] == "fork":
                    subprocess.run([sys.executable, __file__, "", "-second"])
        """,
    )
    expected = ["MainProcess-first"] * 2 + ["MainProcess-second"] * (method == "fork")
    assert run_python(script, method, "-first").stdout.split() == expected


def with_session(function):
    @functools.wraps(function)
    def call(*args, **kwargs):
        return function("session", *args, **kwargs)

    return call


def forwarding(function):
    @functools.wraps(function)
    def call(*args, **kwargs):
        return function(*args, **kwargs)

    return call


def test_an_argument_that_a_decorator_injects_does_not_make_two_calls_one():
    crop = memoize(with_session(lambda session, x=0, y=5: (x, y)))
    assert [crop(3), crop(3, 0), crop(3, 0), crop()] == [(3, 5), (3, 0), (3, 0), (0, 5)]
    plain = memoize(forwarding(lambda x=0, y=5: (x, y)))
    assert (plain(3), plain(3, 5), plain(y=5, x=3), plain.cache_info().misses) == ((3, 5), (3, 5), (3, 5), 1)


def test_an_edited_default_or_closure_is_another_call():
    settings, offset = {"size": 1}, np.zeros(1, int)

    @memoize
    def scaled(x, settings=settings, factor=1):
        return x * settings["size"] * factor + int(offset[0])

    assert scaled(5) == scaled(5, settings) == 5
    settings["size"] = 2
    assert (scaled(5), scaled(5, settings), scaled(5, {"size": 2}), scaled(5, {"size": 1})) == (10, 10, 10, 5)
    scaled.__wrapped__.__defaults__ = settings, 3
    assert (scaled(5), scaled(5, factor=1)) == (30, 10)
    offset[0] = 1
    assert scaled(5) == 31
    offset = np.zeros(1, int)
    misses = scaled.cache_info().misses
    assert (scaled(5), scaled.cache_info().misses) == (30, misses)


@pytest.mark.parametrize("loader_class", [DataLoader, torch.utils.data.DataLoader])
@pytest.mark.parametrize("workers", [0, 1])
def test_large_data_that_it_reads_is_scanned_for_each_pass(workers, loader_class):
    labels = [0] * 100_000
    label_of = memoize(lambda index: labels[index])

    class Labelled:
        def __len__(self):
            return 2

        def __getitem__(self, index):
            return (label_of(index),)

    loader = loader_class(Labelled(), **with_workers(workers, persistent=loader_class is DataLoader))
    for labels[1] in 0, 7, 0:
        assert column(loader) == labels[:2]
    assert label_of.cache_info().misses == 4


def test_a_value_that_keeps_changing_is_named():
    read = memoize(lambda: step)
    with pytest.warns(EpochlessWarning, match="reads a closure value or default, which keeps changing"):
        for step in range(10):
            assert read() == step


def test_a_tensors_device_is_part_of_the_call():
    device_of = memoize(lambda tensor: str(tensor.device))
    assert [device_of(torch.zeros(0, device=device)) for device in ("cpu", "meta", "cpu")] == ["cpu", "meta", "cpu"]
