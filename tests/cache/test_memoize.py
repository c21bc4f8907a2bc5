import functools
import multiprocessing
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from support import column, run_python, with_workers, write_script

from epochless import DataLoader, memoize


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
    assert vars(fibonacci.cache_info()) == {"hits": 0, "misses": 0, "entries": 0, "bytes": 0}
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
