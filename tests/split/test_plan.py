"""Planning is a function of the source. It needs no file and no worker, and runs none of the user's code."""

import ast
import dataclasses
import random
import time
from random import random as load_image

import numpy as np
import pytest
from numpy.random import default_rng

from epochless._plan.plan import Choices, make_plan


def random_crop(value):
    raise AssertionError("planning has run this")


class Base:
    def __init__(self):
        self.paths, self.labels, self.count = ["nowhere.npy"], [0], 0

    def __len__(self):
        return 1


class ByWhatItDoes(Base):
    def __getitem__(self, index):
        value = random_crop(np.load(self.paths[index]))
        noise = load_image()
        return value + noise, self.labels[index]


class MaskAfterTheDraw(Base):
    def __getitem__(self, index):
        image = np.load(self.paths[index])
        flip = default_rng().random()
        mask = np.load(self.paths[0])
        return image, mask, flip


class SeededByIndex(Base):
    def __getitem__(self, index):
        return np.load(self.paths[index]) + default_rng(index).random()


class Timed(Base):
    def __getitem__(self, index):
        start = time.time()
        value = np.load(self.paths[index])
        return value, time.time() - start


class Counts(Base):
    def __getitem__(self, index):
        value = np.load(self.paths[index])
        self.count += 1
        return value * self.count


class DrawsItsFile(Base):
    def __getitem__(self, index):
        return np.load(random.choice(self.paths))


class Scratch(Base):
    def __getitem__(self, index):
        self.value = np.load(self.paths[index])
        return self.value * 2


def skipped(source):
    return [ast.unparse(node) for _, cut in make_plan(source, Choices()).shapes for node in cut.skipped]


@pytest.mark.parametrize(
    ("cls", "expected"),
    [
        (ByWhatItDoes, ["value = random_crop(np.load(self.paths[index]))"]),
        (MaskAfterTheDraw, ["image = np.load(self.paths[index])"]),
        (Timed, ["value = np.load(self.paths[index])"]),
        (Counts, ["value = np.load(self.paths[index])"]),
        (SeededByIndex, []),
        (DrawsItsFile, []),
    ],
)
def test_what_a_hit_skips(cls, expected):
    assert skipped(cls()) == expected


def test_a_plan_is_frozen_and_depends_on_nothing_but_the_source():
    choices = Choices()
    first, second = (make_plan(ByWhatItDoes(), choices) for _ in range(2))
    assert first.digest == second.digest != make_plan(Timed(), choices).digest and choices == Choices()
    with pytest.raises(dataclasses.FrozenInstanceError):
        first.digest = b""


def test_what_only_the_tail_reads_is_no_part_of_the_identity():
    source = ByWhatItDoes()
    assert make_plan(source, Choices()).left_out == {id(source): {"labels"}}


def test_the_first_draw_is_named_where_nothing_comes_before_it():
    assert "random.choice" in ast.unparse(make_plan(DrawsItsFile(), Choices()).first_draw[1])
    assert make_plan(SeededByIndex(), Choices()).first_draw is None


def test_an_attribute_that_is_assigned_before_it_is_read_carries_nothing():
    assert (make_plan(Scratch(), Choices()).scratch, make_plan(Counts(), Choices()).scratch) == ({"value"}, set())


class ErasesInItsCopy(Base):
    def __init__(self):
        super().__init__()
        self.data = np.zeros((1, 4))

    def __getitem__(self, index):
        data = np.sqrt(self.data[index])
        data[random.randrange(4)] = 0
        return data


def test_a_variable_at_the_cut_is_not_taken_for_the_attribute_of_its_name():
    assert skipped(ErasesInItsCopy()) == ["data = np.sqrt(self.data[index])"]
