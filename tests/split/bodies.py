"""A seeded generator of datasets that are aimed at the cut, and the comparison of each with the plain program."""

import collections
import importlib.util
import itertools
import random
import re
import sys
import textwrap
import warnings

import numpy as np
import torch
from support import with_workers
from together import seed_all

from epochless import DataLoader, cached

COUNT, EPOCHS = 8, 3

MODULE = """
import contextlib, functools, io, itertools, os, random, secrets, threading, time, uuid
import random as dice
from random import random as chance
import numpy as np, torch
from numpy.random import default_rng
from PIL import Image
from torchvision import transforms

RAN, SETTINGS, HISTORY, TOTAL, DICE, SCALE = [], {"gain": 2}, [], 0, random.Random(5), 3

def steady(value):
    return value * SCALE + 1

def noisy(value):
    return value + random.random()

def seldom(value, index):
    return value + np.random.rand() if index == 6 else value

def in_place(value):
    value += 1

def careful(path):
    try:
        return np.load(path)
    except OSError:
        return np.zeros(4)

def both(path, step):
    value = np.load(path)
    return step(value)

def bump():
    global TOTAL
    TOTAL += 1
    return TOTAL

def remembers(value, past=[]):
    past.append(value)
    return len(past)

@functools.cache
def table(root):
    return np.load(f"{root}/0.npy")

def passing(function):
    @functools.wraps(function)
    def wrapper(*args):
        return function(*args)
    return wrapper

def shaking(function):
    def wrapper(self, index):
        return function(self, index), random.random() if index == 2 else 0
    return wrapper

def retrying(function):
    def wrapper(self, index):
        try:
            return function(self, index)
        except (OSError, ValueError):
            return function(self, 0)
    return wrapper

class Toggle:
    def __init__(self):
        self.on = False
    def __call__(self, value):
        self.on = not self.on
        return -value if self.on else value

class Box:
    def __init__(self, value):
        self.value = value

class Inner:
    def __init__(self, root):
        self.root = root
    def __len__(self):
        return 8
    def __getitem__(self, index):
        value = np.load(f"{self.root}/{index}.npy")
        return noisy(value)

class Source:
    calls = 0

    def __init__(self, root):
        self.root, self.paths = root, [f"{root}/{index}.npy" for index in range(8)]
        self.held, self.rows = np.arange(32.0).reshape(8, 4), [{"tags": [index]} for index in range(40)]
        self.own, self.numpy, self.torch = random.Random(1), default_rng(2), torch.Generator().manual_seed(3)
        self.lock, self.cycle, self.file = threading.Lock(), itertools.cycle(range(5)), io.BytesIO(b'ab.' * 999)
        self.count, self.last, self.lazy, self.memo, self.recent, self._level = 0, 0, None, {}, [], 1
        self.toggle, self.inner, self.shake, self.marker, self.started = Toggle(), Inner(root), noisy, Box(0), False
        self.steps = transforms.Compose([transforms.CenterCrop(4), transforms.RandomHorizontalFlip()])

    def __len__(self):
        return 8

    @property
    def level(self):
        return self._level

    @level.setter
    def level(self, value):
        self._level = value

    @property
    def luck(self):
        return self.own.random()

    def read(self, index):
        return np.load(self.paths[index])

    def item(self, index):
        value = self.read(index)
        return self.shake(value)

    DECORATOR
    def __getitem__(self, index):
BODY
"""

READS = [
    "a = np.load(self.paths[index])",
    "a = self.read(index)",
    "a = self.item(index)",
    "a = self.inner[index]",
    "a = both(self.paths[index], self.shake)",
    "a = careful(self.paths[index] + '.gone' * (index == 3))",
    "a = np.load(self.paths[index], mmap_mode='r')",
    "a = self.held[index]",
    "a = self.held[index].copy()",
    "a = table(self.root) + index",
    "a = self.shake(np.load(self.paths[index]))",
    "with open(self.paths[index], 'rb') as stream:\n    a = np.load(stream)",
    "a = np.array(self.steps(Image.open(f'{self.root}/{index}.png')), float)[0]",
    "a = np.load(self.paths[random.randrange(8) if index == 4 else index])",
    "if index not in self.memo:\n    self.memo[index] = np.load(self.paths[index])\na = self.memo[index]",
    "if self.lazy is None:\n    self.lazy = np.load(self.paths[1])\na = self.lazy + index",
]
DRAWS = [
    *("random.random()", "dice.random()", "chance()", "np.random.rand()", "torch.rand(()).item()", "DICE.random()"),
    *("self.own.random()", "self.numpy.random()", "torch.rand((), generator=self.torch).item()", "self.luck"),
    *("noisy(0)", "seldom(0, index)", "self.shake(0)", "getattr(random, 'ran' + 'dom')()", "(lambda: chance())()"),
    *("torch.empty(()).uniform_().item()", "sum(chance() for _ in range(2))", "default_rng(index).random()"),
    *("random.Random(index).random()", "sum(map(noisy, [1]))", "eval('random.random()')"),
]
ENTROPY = [
    *("default_rng().random()", "np.random.RandomState().rand()", "random.Random().random()", "time.perf_counter_ns()"),
    *("os.urandom(8)", "uuid.uuid4().hex", "secrets.token_hex()", "random.SystemRandom().random()"),
]
STATEMENTS = [
    *["a = a + DRAW", "n += DRAW", "b = b * DRAW", "items.append(DRAW)", "if DRAW > 0.5:\n    a = a[::-1]"] * 3,
    *["a = steady(a)", "b = np.load(self.paths[7 - index])", "n += SETTINGS['gain']", "RAN.append(LINE)"] * 3,
    *("fresh.append(ENTROPY)", "fresh.append(ENTROPY)"),
    # Aliases, edits in place and tests of identity
    *("b = a", "b = a[:2]", "b = a.reshape(2, -1)[0]", "items.append(a)", "items = [items, b]", "box = Box(a)"),
    *("a += 1", "b[0] = DRAW", "in_place(b)", "box.value = box.value + 1", "a, b = b, a", "b = self.held[index]"),
    *("n += a is b", "n += box is self.marker", "box = self.marker", "n += box.value is a", "n += a.flags.writeable"),
    *("items = self.rows[index]['tags']", "items = list(self.rows[index]['tags'])", "b = torch.from_numpy(+a).numpy()"),
    # What one load leaves for the next
    *("self.count += 1", "n += self.count", "self.last = index", "n += self.last", "self.level = index"),
    *("n += self.level", "Source.calls += 1", "n += Source.calls", "n += bump()", "n += remembers(index)"),
    *(
        "HISTORY.append(index)",
        "n += len(HISTORY)",
        "self.recent = [*self.recent[-2:], index]",
        "n += sum(self.recent)",
    ),
    *("SETTINGS['gain'] = index", "setattr(self, 'last', n)", "a = self.toggle(a)", "n += next(self.cycle)"),
    *("n += self.file.read(1)[0]", "self.file.seek(index)", "self.scratch = a\nb = self.scratch"),
    *("b = b if self.lazy is None else self.lazy", "n += 0 if self.lazy is None else self.lazy[0]"),
    *("random.seed(index)", "np.random.seed(index)", "torch.manual_seed(index)"),
    "if not self.started:\n    random.seed(7)\n    self.started = True",
    # Iterators, closures, imports, errors and early returns
    *("pairs = iter([1, 2, 3] * 4)", "n += next(pairs)", "pairs = (each * n for each in range(12))", "del b\nb = a"),
    *("def late():\n    return n\nget = late", "get = lambda: float(a[0])", "n += get()", "n = (m := n + 1) * m"),
    *(
        "import math\nn += math.pi",
        "from random import uniform\nn += uniform(0, 1)",
        "import random as r\nn += r.random()",
    ),
    *(
        "n += int('x' * (index == 5) or 1)",
        "assert index != 1, 'no'",
        "np.load(self.paths[index] + 'x' * (index == 2))",
    ),
    *("if index == 3:\n    return 'early', a, fresh", "if index == 6:\n    return None", "n += len(locals()) > 0"),
]
AROUND = [
    *["INSIDE"] * 12,
    *("if index == 5:\n    INSIDE", "if index % 2:\n    INSIDE\nelse:\n    n += 1", "if DRAW < 0.2:\n    INSIDE"),
    *("with self.lock:\n    INSIDE", "with torch.no_grad():\n    INSIDE", "for _ in range(index % 3):\n    INSIDE"),
    *("with contextlib.suppress(Exception):\n    INSIDE", "with open(self.paths[0], 'rb') as other:\n    INSIDE"),
    *("try:\n    INSIDE\nexcept Exception:\n    n -= 1", "try:\n    INSIDE\nexcept Exception:\n    n += DRAW"),
    *(
        "try:\n    INSIDE\nfinally:\n    n += 2",
        "try:\n    INSIDE\nexcept OSError:\n    return self[0] if index else 0",
    ),
]
LEADS = [*[""] * 8, "self.count += 1", "start = DRAW", "index = index % 8", "RAN.append(LINE)"]
LEADS += ["if self.lazy is None:\n    self.lazy = np.load(self.paths[2])", "self.file.seek(3)", "bump()"]
ENDS = [
    "return a, b, n, items, box.value, fresh",
    "return self.shake(a), b, n, items, fresh",
    "return a + DRAW, n, fresh",
]
DECORATORS = [*[""] * 9, "@passing", "@shaking", "@retrying"]

OWN_NAMES = [
    "steady",
    "noisy",
    "seldom",
    "careful",
    "both",
    "bump",
    "remembers",
    "shake",
    "late",
    "toggle",
    "held",
    "own",
    "luck",
    "lazy",
    "memo",
    "get",
    "box",
]
MISLEADING = [
    "random_crop",
    "load_image",
    "read_file",
    "decode",
    "augment",
    "transform",
    "rand_flip",
    "normalize",
    "seed",
    "rng",
    "cache",
]
MISLEADING += ["generator", "imread", "shuffle_all", "sample_noise", "open_it", "fetch"]


def text_of(seed, renamed=False):
    """With `renamed`, the same program, whose functions and variables have names that suggest something else."""
    draw, lines = random.Random(seed), itertools.count()

    def nested(inside):
        return re.sub("^( *)INSIDE", lambda at: textwrap.indent(inside, at[1]), draw.choice(AROUND), flags=re.M)

    start = "n, items, box, fresh, pairs, get = 0, [], Box(1), [], None, int"
    parts = [draw.choice(LEADS), draw.choice(READS), "b = a * 2", start]
    parts += [nested("\n".join(draw.choices(STATEMENTS, k=draw.randint(1, 2)))) for _ in range(draw.randint(0, 4))]
    holes = {"DRAW": lambda: draw.choice(DRAWS), "ENTROPY": lambda: draw.choice(ENTROPY), "LINE": lines.__next__}
    body = re.sub("|".join(holes), lambda hole: str(holes[hole[0]]()), "\n".join([*parts, draw.choice(ENDS)]))
    text = MODULE.replace("DECORATOR", draw.choice(DECORATORS)).replace("BODY", textwrap.indent(body, " " * 8))
    names = dict(zip(OWN_NAMES, draw.sample(MISLEADING, len(OWN_NAMES)), strict=True))
    names = {old: new + "_" * (new == "seed") for old, new in names.items()}
    return re.sub(rf"\b({'|'.join(names)})\b", lambda it: names[it[0]], text) if renamed else text


def write_files(root):
    from PIL import Image

    for index in range(COUNT):
        np.save(root / f"{index}.npy", np.arange(4.0) + 10 * index)
        Image.fromarray(np.arange(36, dtype=np.uint8).reshape(6, 6) + index).save(root / f"{index}.png")


def module_of(path):
    spec = importlib.util.spec_from_file_location(path.stem, path)
    sys.modules[path.stem] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


class Outcomes:
    """Several datasets behind one loader. A batch comes from one of them, and is described where it is made."""

    def __init__(self, datasets):
        self.datasets = datasets

    def __getitems__(self, pairs):
        dataset, indices = self.datasets[pairs[0][0]], [index for _, index in pairs]
        source, fresh = getattr(dataset, "dataset", dataset), []
        try:
            samples = [dataset[each] for each in indices] if dataset is source else dataset.__getitems__(indices)
            found = [described(sample, fresh) for sample in samples]
        except Exception as error:
            found = type(error).__name__, str(error)
        own = source_generators(source)
        states = random.getstate(), np.random.get_state()[1].tobytes(), np.random.get_state()[2], own
        return found, hash((states, torch.get_rng_state().numpy().tobytes())), fresh


def source_generators(source):
    own = next(value for value in vars(source).values() if isinstance(value, random.Random))
    return own.getstate(), str(source.numpy.bit_generator.state), source.torch.get_state().numpy().tobytes()


def described(value, fresh, is_a_sample=True):
    """What comes from entropy is the last field of a sample. It goes into `fresh`."""
    if type(value) is tuple and is_a_sample and type(value[-1]) is list:
        fresh += value[-1]
        return described(value[:-1], fresh, False)
    if type(value) in (tuple, list):
        return type(value).__name__, [described(item, fresh, is_a_sample) for item in value]
    return (value.dtype.str, value.tolist()) if isinstance(value, np.ndarray) else repr(value)


def run(paths, root, workers, is_cached):
    """For each module its batches, how often its lines have run in this process, and its hits."""
    modules = [module_of(path) for path in paths]
    sources = [module.Source(str(root)) for module in modules]
    datasets = list(map(cached, sources)) if is_cached else sources
    batches, order, seen = [[] for _ in paths], random.Random(0), set()
    seed_all(0)
    for _ in range(EPOCHS):
        shuffled = [(at, order.sample(range(COUNT), COUNT)) for at in range(len(paths))]
        sampler = [[(at, each) for each in indices[start : start + 4]] for at, indices in shuffled for start in (0, 4)]
        cls = DataLoader if is_cached else torch.utils.data.DataLoader
        loader = cls(Outcomes(datasets), batch_sampler=sampler, collate_fn=tuple, **with_workers(workers))
        for pairs, (found, states, fresh) in zip(sampler, loader, strict=True):
            batches[pairs[0][0]].append((found, states, [each not in seen and not seen.add(each) for each in fresh]))
    hits = [each.stats().hits - each.stats().checks if is_cached else 0 for each in datasets]
    for each in datasets if is_cached else ():
        each.close()
    for path in paths:
        del sys.modules[path.stem]
    return batches, [collections.Counter(module.RAN) for module in modules], hits


def compare(seeds, root, workers, renamed=False):
    """Returns how many of them have had hits."""
    paths = [root / f"body_{seed}_{int(renamed)}.py" for seed in seeds]
    for seed, path in zip(seeds, paths, strict=True):
        path.write_text(text_of(seed, renamed))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        expected, found = run(paths, root, workers, False), run(paths, root, workers, True)
    for end in range(2, 2 * EPOCHS + 1, 2):  # in the order of their making: one that differs moves all generators
        for seed, path, plain, ours in zip(seeds, paths, expected[0], found[0], strict=True):
            assert ours[:end] == plain[:end], f"seed {seed}:{path.read_text().rpartition('(value)')[2]}"
    for seed, plain, ours in zip(seeds, expected[1], found[1], strict=True):
        assert ours <= plain, f"seed {seed} has run a line more often"
    return sum(map(bool, found[2]))
