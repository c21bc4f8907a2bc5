import collections

import pytest

from epochless._fast import catalogue, kernels


@pytest.fixture(autouse=True)
def checks_are_not_rationed(monkeypatch):
    monkeypatch.setattr(catalogue, "_LOOKUPS_PER_CHECK", 0)


@pytest.fixture
def kernel_calls(monkeypatch):
    """How often each kernel has run, and "batch" for the images that were painted together."""
    calls = collections.Counter()

    def counted(name, kernel):
        def call(*arguments):
            calls[name] += 1
            calls["batch"] += name == "paint" and len(arguments[1]) > 1
            return kernel(*arguments)

        return call

    for name in "paint", "resize":
        monkeypatch.setattr(kernels, name, counted(name, getattr(kernels, name)))
    return calls
