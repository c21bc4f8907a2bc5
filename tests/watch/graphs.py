"""Random object graphs, edits to them, and a dataset whose sample is all that its graph holds."""

import collections
import functools
import zlib

import numpy as np
import torch


class Record:
    def __init__(self, **fields):
        vars(self).update(fields)


class Slotted:
    __slots__ = "left", "right"


def inside(value):
    if isinstance(value, Record):
        return [item for _, item in sorted(vars(value).items())]
    if isinstance(value, Slotted):
        return [value.left, value.right]
    if isinstance(value, dict):
        return list(value.values())
    return list(value) if isinstance(value, list | tuple | collections.deque) else None


def reachable(root):
    found, seen = [root], {id(root)}
    for value in found:
        for item in inside(value) or ():
            if not isinstance(item, int | str) and id(item) not in seen:
                seen.add(id(item))
                found.append(item)
    return found


class Graphed:
    """A sample is a checksum of each value that can be reached, and of its children. Sharing does not show in it."""

    def __init__(self, root):
        self.root = root

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return functools.reduce(self.checksum, [self.root], None)  # out of the hook's sight, which would take minutes

    def checksum(self, _, root):
        values = reachable(root)
        labels = {id(value): self.describe(value, {}) for value in values}
        labels = {id(value): self.describe(value, labels) for value in values}
        return zlib.crc32(repr((labels[id(root)], sorted(set(labels.values())))).encode())

    def describe(self, value, labels):
        items = inside(value)
        if items is None:
            return zlib.crc32(repr(value.tolist()).encode())
        shown = [item if isinstance(item, int | str) else labels.get(id(item)) for item in items]
        return zlib.crc32(repr((type(value).__name__, shown)).encode())


def make(chance, deep):
    """With cycles and shared parts, a list of over 4,096 linked items, and if `deep` a chain of 5,000."""
    pool = []

    def any_value():
        return chance.choice(pool) if pool and chance.random() < 0.7 else chance.randrange(100)

    def slotted():
        value = Slotted()
        value.left, value.right = any_value(), any_value()
        return value

    makers = [
        lambda: Record(a=any_value(), b=any_value()),
        lambda: [any_value() for _ in range(chance.choice([2, 20]))],
        lambda: {"a": any_value(), "b": any_value()},
        lambda: (any_value(), any_value()),
        lambda: collections.deque([any_value(), 1]),
        slotted,
    ]
    pool += np.zeros(3), torch.zeros(2)
    for _ in range(25):
        pool.append(chance.choice(makers)())
    for value in chance.choices(pool, k=6):
        assign(chance, value, chance.choice(pool))
    links = [lambda item: Record(a=1, b=item), lambda item: {"a": 1, "b": item}, lambda item: [1, item]]
    link, many = chance.choice(links), []
    for number in range(4200):
        many.append(link(many[-1] if number % (5000 if deep else 20) else any_value()))
    chain = any_value()
    for step in chance.choices(links, k=5000) if deep and chance.random() < 0.5 else [link] * (5000 if deep else 5):
        chain = step(chain)
    return Record(a=pool[-8:], b=many, c=chain)


def assign(chance, target, value):
    if isinstance(target, Record | Slotted):
        setattr(target, chance.choice(["a", "b"] if isinstance(target, Record) else ["left", "right"]), value)
    elif isinstance(target, dict):
        target[chance.choice("ab")] = value
    elif isinstance(target, list | collections.deque):
        target[chance.randrange(len(target))] = value
    elif not isinstance(target, tuple):
        target[0] += 1


def edit(chance, root):
    """Somewhere in the small part, in the long list or down the chain."""
    values = reachable(chance.choice([root.a, root.a, root.b, root.c]))
    near = reachable(root.a)
    new = chance.choice([chance.randrange(100, 10**6), chance.choice(near), chance.choice(values), Record(a=1, b=2)])
    assign(chance, chance.choice(values), new)
