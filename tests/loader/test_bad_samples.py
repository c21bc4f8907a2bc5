"""Errors that name their sample, and `max_errors=`."""

import os
import signal
import threading
import warnings

import pytest
import torch
from PIL import Image, UnidentifiedImageError
from support import Stream, assert_same, column, count_ours, wait_until
from torch.utils import data
from torchvision import transforms
from torchvision.datasets import ImageFolder

from epochless import DataLoader, EpochlessWarning, cached
from epochless._loader.execution.multiprocess import ProcessExecutor
from epochless._loader.execution.pool import Pool

WORKERS = pytest.mark.parametrize("workers", [0, 2])
TIMEOUT = 60


class Failing(data.Dataset):
    def __init__(self, length, raises=(), kills=()):
        self.length, self.raises, self.kills = length, set(raises), set(kills)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if index in self.raises:
            raise KeyError("no label")
        if index in self.kills:
            os.kill(os.getpid(), signal.SIGKILL)
        return index, torch.rand(())


class Photos(data.Dataset):
    def __init__(self, paths):
        self.paths, self.transform = paths, transforms.Compose([transforms.RandomCrop(4), transforms.ToTensor()])

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        image = Image.open(self.paths[index]).convert("RGB")
        return self.transform(image), index


@pytest.fixture
def paths(tmp_path):
    """Twelve images, of which the eighth is text."""
    (tmp_path / "cat").mkdir()
    made = [tmp_path / "cat" / f"{index:02}.png" for index in range(12)]
    for index, path in enumerate(made):
        Image.new("RGB", (8, 8), (index, 0, 0)).save(path)
    made[7].write_text("<html>404</html>")
    return made


def shown(error):
    return "\n".join([str(error), *getattr(error, "__notes__", ())])


def quietly(action):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", EpochlessWarning)
        return action()


def all_but(length, *left_out):
    return [index for index in range(length) if index not in left_out]


@WORKERS
@pytest.mark.parametrize("wrap", [lambda dataset: dataset, cached, lambda dataset: cached(dataset, threads=4)])
@pytest.mark.parametrize("kind", ["own", "folder"])
def test_an_error_keeps_its_type_and_names_the_index_and_the_file(paths, workers, wrap, kind):
    dataset = Photos(paths) if kind == "own" else ImageFolder(paths[0].parent.parent, transforms.ToTensor())
    with pytest.raises(UnidentifiedImageError) as caught:
        list(DataLoader(wrap(dataset), batch_size=3, num_workers=workers))
    assert f"sample 7 ({paths[7]})" in shown(caught.value)


@WORKERS
@pytest.mark.parametrize("wrap", [lambda dataset: dataset, cached])
def test_the_index_is_the_loaders_and_not_that_inside_a_subset(paths, workers, wrap):
    with pytest.raises(UnidentifiedImageError) as caught:
        list(DataLoader(data.Subset(wrap(Photos(paths)), [1, 3, 7, 9]), batch_size=2, num_workers=workers))
    assert f"sample 2 ({paths[7]})" in shown(caught.value)


class Rows(Photos):
    def __getitem__(self, index):
        row = {"path": str(self.paths[index]), "label": None}
        return len(row["label"])


def test_the_file_may_be_a_field_of_a_row(paths):
    with pytest.raises(TypeError) as caught:
        list(DataLoader(Rows(paths)))
    assert f"sample 0 ({paths[0]})" in shown(caught.value)


@WORKERS
@pytest.mark.parametrize("max_errors", [0, 5])
def test_an_error_in_collating_names_the_batch(workers, max_errors):
    with pytest.raises(RuntimeError, match="equal size") as caught:
        list(DataLoader([torch.ones(1)] * 3 + [torch.ones(2)], 2, num_workers=workers, max_errors=max_errors))
    assert "the samples [2, 3]" in shown(caught.value)


@WORKERS
def test_failing_samples_are_left_out_with_one_warning_each_and_listed(workers):
    loader = DataLoader(Failing(12, raises=[2, 9]), batch_size=4, num_workers=workers, max_errors=2)
    with pytest.warns(EpochlessWarning, match=r"sample [29] raised KeyError") as caught:
        epochs = [[batch[0].tolist() for batch in loader] for _ in range(3)]
    assert epochs == [[[0, 1, 3], [4, 5, 6, 7], [8, 10, 11]]] * 3
    assert count_ours(caught) == 2
    assert [(failed.index, type(failed.error)) for failed in loader.errors] == [(2, KeyError), (9, KeyError)]


@WORKERS
@pytest.mark.parametrize("max_errors", [2, 0.02, "2%", "2"])
def test_the_error_past_the_count_or_share_is_raised(workers, max_errors):
    loader = DataLoader(Failing(100, raises=[1, 12, 33]), batch_size=10, num_workers=workers, max_errors=max_errors)
    seen = []
    with pytest.raises(KeyError) as caught:
        quietly(lambda: seen.extend(index for batch in loader for index in batch[0].tolist()))
    assert seen == all_but(30, 1, 12)
    assert "sample 33" in shown(caught.value) and "is used up" in shown(caught.value)


@pytest.mark.parametrize("value", [-1, 1.5, "many", None.__class__])
def test_a_wrong_max_errors_is_refused(value):
    with pytest.raises((TypeError, ValueError), match="max_errors"):
        DataLoader(Failing(4), max_errors=value)


def test_a_stream_refuses_max_errors():
    with pytest.raises(ValueError, match="max_errors"):
        DataLoader(Stream(4), max_errors=1)


@WORKERS
def test_without_a_failure_batches_are_torchs(workers, paths):
    def epochs(make, dataset, **ours):
        torch.manual_seed(0)
        loader = make(dataset, batch_size=4, shuffle=True, num_workers=workers, **ours)
        return [list(loader) for _ in range(2)]

    good = paths[:7]
    assert_same(epochs(DataLoader, cached(Photos(good)), max_errors=3), epochs(data.DataLoader, Photos(good)))


@WORKERS
@pytest.mark.parametrize("threads", [0, 4])
def test_a_cached_sample_that_failed_comes_back_once_its_file_is_repaired(paths, workers, threads):
    loader = DataLoader(cached(Photos(paths), threads=threads), batch_size=4, num_workers=workers, max_errors=1)
    with pytest.warns(EpochlessWarning, match="07.png"):
        assert column(loader, 1) == all_but(12, 7)
    Image.new("RGB", (8, 8)).save(paths[7])
    assert column(loader, 1) == all_but(12)


@WORKERS
@pytest.mark.parametrize("batch_size", [None, 2])
def test_a_batch_with_no_sample_left_is_skipped(workers, batch_size):
    loader = DataLoader(Failing(6, raises=[2, 3]), batch_size=batch_size, num_workers=workers, max_errors=2)
    batches = quietly(lambda: [torch.as_tensor(batch[0]).flatten().tolist() for batch in loader])
    assert batches == ([[0, 1], [4, 5]] if batch_size else [[0], [1], [4], [5]])


@pytest.mark.parametrize("persistent", [False, True])
def test_a_sample_that_kills_its_worker_is_found_and_counts_the_same(persistent):
    dataset = Failing(24, kills=[5, 18], raises=[6])
    options = {"num_workers": 2, "persistent_workers": persistent, "max_errors": 3, "max_restarts": 0}
    with DataLoader(dataset, batch_size=4, **options) as loader, pytest.warns(EpochlessWarning) as caught:
        assert [column(loader) for _ in range(2)] == [all_but(24, 5, 6, 18)] * 2
    assert count_ours(caught) == 3
    assert [failed.index for failed in loader.errors] == [5, 6, 18]
    assert "is killed by signal" in str(loader.errors[0].error)


def test_a_killer_past_the_count_is_raised():
    loader = DataLoader(Failing(8, kills=[1, 6]), batch_size=4, num_workers=2, max_errors=1)
    with loader, pytest.raises(RuntimeError, match="It was loading sample 6"):
        quietly(lambda: list(loader))


class KilledOnce(Failing):
    def __init__(self, length, mark):
        super().__init__(length)
        self.mark = mark

    def __getitem__(self, index):
        if index == 5 and not os.path.exists(self.mark):
            os.mkdir(self.mark)
            os.kill(os.getpid(), signal.SIGKILL)
        return super().__getitem__(index)


def test_a_death_that_does_not_come_again_blames_no_sample(tmp_path):
    loader = DataLoader(KilledOnce(16, str(tmp_path / "mark")), batch_size=4, num_workers=2, max_errors=5, seed=0)
    with pytest.warns(EpochlessWarning, match="SIGKILL"):
        batches = list(loader)
    assert_same(batches, list(DataLoader(Failing(16), batch_size=4, seed=0)))
    assert loader.errors == []


class Hangs(Failing):
    def __init__(self, length, index, folder, kills=()):
        super().__init__(length, kills=kills)
        self.index, self.folder = index, folder

    def __getitem__(self, index):
        if index == self.index:
            (self.folder / str(os.getpid())).touch()
            threading.Event().wait()
        return super().__getitem__(index)


@pytest.fixture
def hung(monkeypatch, tmp_path):
    """The folder in which workers say that they hang. Time runs out once all with work have, and for no slow one."""

    def poll(executor, seconds, real=ProcessExecutor.poll):
        assert seconds in (0, TIMEOUT)
        while True:
            busy = {str(executor._pool.workers[job.worker].process.pid) for job in executor._jobs.values()}
            is_over = not seconds or busy <= set(os.listdir(tmp_path))
            if (exits := real(executor, min(seconds, 0.01))) is not None or is_over:
                return exits

    monkeypatch.setattr(ProcessExecutor, "poll", poll)
    return tmp_path


def test_a_sample_that_outlasts_the_timeout_is_found(hung):
    loader = DataLoader(Hangs(12, 6, hung), batch_size=4, num_workers=2, timeout=TIMEOUT, max_errors=1)
    with pytest.warns(EpochlessWarning, match="timed out"):
        assert column(loader) == all_but(12, 6)
    assert [failed.index for failed in loader.errors] == [6]


@WORKERS
@pytest.mark.parametrize("ranks", [1, 2])
def test_resume_is_exact_at_every_step(workers, ranks):
    def make():
        dataset, shard = Failing(14, raises=[0, 1, 2, 3, 4, 5, 9, 12]), (0, ranks)
        return DataLoader(dataset, batch_size=2, shuffle=True, num_workers=workers, seed=1, max_errors=8, shard=shard)

    def check():
        with make() as loader:
            steps = [(batch, loader.state_dict()) for batch in loader.steps(10)]
        for done, (_, state) in enumerate(steps[:-1], 1):
            with make() as resumed:
                resumed.load_state_dict(state)
                assert_same(list(resumed.steps(until=10)), [batch for batch, _ in steps[done:]])

    quietly(check)


@WORKERS
@pytest.mark.parametrize("split", ["shard", "sampler"])
def test_ranks_make_the_same_number_of_steps(workers, split):
    bad = [0, 1, 2, 3, 4, 6, 13, 14, 15]
    dataset, steps = Failing(16, raises=bad), []
    for rank in range(2):
        sampler = data.DistributedSampler(dataset, 2, rank, shuffle=False)
        options = {"shard": (rank, 2), "seed": 0} if split == "shard" else {"sampler": sampler}
        with DataLoader(dataset, batch_size=2, num_workers=workers, max_errors=9, **options) as loader:
            steps.append(quietly(lambda: [batch[0].tolist() for batch in loader]))
    assert [len(batches) for batches in steps] == [4, 4]
    assert {index for batches in steps for batch in batches for index in batch} == set(all_but(16, *bad))


@WORKERS
@pytest.mark.parametrize("threads", [0, 4])
def test_warm_carries_on_and_reports(paths, workers, threads):
    dataset = cached(Photos(paths), threads=threads)
    with pytest.warns(EpochlessWarning, match=r"(?s)could not load 1 of 12 samples.*07\.png") as caught:
        result = dataset.warm(num_workers=workers, progress=False)
    assert count_ours(caught) == 1
    assert (result.entries, [failed.index for failed in result.errors]) == (11, [7])


def test_warm_raises_when_nothing_loads(tmp_path):
    with pytest.raises(FileNotFoundError):
        cached(Photos([tmp_path / f"{index}.png" for index in range(5)])).warm(num_workers=2, progress=False)


def test_warm_on_a_rank_needs_no_stand_ins(monkeypatch, tmp_path):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(FileNotFoundError):
        cached(Photos([tmp_path / f"{index}.png" for index in range(5)])).warm(num_workers=0, progress=False)


class Collates(Failing):
    def __getitems__(self, indices):
        return data.default_collate([self[index] for index in indices])


class Pads(Failing):
    def __getitems__(self, indices):
        noise = torch.rand(())
        return [(self[index][0], torch.full([max(indices)], noise)) for index in indices]


@WORKERS
@pytest.mark.parametrize(("cls", "collate"), [(Collates, tuple), (Pads, None)])
def test_a_dataset_that_loads_batches_is_given_the_good_samples_together(workers, cls, collate):
    options = {"num_workers": workers, "collate_fn": collate, "seed": 0}
    found = quietly(lambda: list(DataLoader(cls(8, raises=[1]), batch_size=4, max_errors=1, **options)))
    assert_same(found, list(DataLoader(cls(8), batch_sampler=[[0, 2, 3], [4, 5, 6, 7]], **options)))


class FailsInCompany(Failing):
    def __getitems__(self, indices):
        if len(indices) > 1:
            raise ConnectionError
        return [self[indices[0]]]


def test_samples_that_load_only_alone_still_make_their_batch():
    assert column(DataLoader(FailsInCompany(8), batch_size=4, max_errors=1)) == all_but(8)


class PadsAndIsKilledOnce(Pads, KilledOnce):
    pass


def test_a_death_leaves_the_draws_of_a_cached_dataset_that_loads_batches(tmp_path):
    dataset = cached(PadsAndIsKilledOnce(8, str(tmp_path / "mark")))
    found = quietly(lambda: list(DataLoader(dataset, batch_size=4, num_workers=1, max_errors=1, seed=0)))
    assert_same(found, list(DataLoader(Pads(8), batch_size=4, seed=0)))


def test_killers_that_stand_in_for_each_other_are_each_found_once():
    dataset, options = Failing(16, kills=range(10)), {"shard": (0, 2), "seed": 0, "prefetch_factor": 1}
    with DataLoader(dataset, num_workers=1, max_errors=5, **options) as loader:
        assert quietly(lambda: next(iter(loader)))[0].tolist() == [10]
        assert loader.stats().restarts <= 2 * 5


def test_the_timeout_is_for_the_workers_and_not_for_the_trainers_own_work(monkeypatch):
    waits, wait = [], Pool.wait
    monkeypatch.setattr(Pool, "wait", lambda pool, seconds: waits.append(seconds) or wait(pool, seconds))
    with DataLoader(Failing(4), num_workers=1, timeout=TIMEOUT) as loader:
        assert column(loader.steps(4)) == all_but(4)
    assert set(waits) - {0} == {TIMEOUT}


def test_a_hang_in_a_batch_that_was_given_up_is_not_raised(hung, monkeypatch):
    options = {"num_workers": 1, "persistent_workers": True, "timeout": TIMEOUT, "max_errors": 2}
    with DataLoader(Hangs(4, 3, hung, kills=[0]), batch_size=2, **options) as loader:
        assert quietly(lambda: next(iter(loader)))[0].tolist() == [1]
        wait_until(lambda: os.listdir(hung))
        assert quietly(lambda: next(iter(loader)))[0].tolist() == [1]
        monkeypatch.setattr("epochless._loader.execution.pool._GRACE", 1.0)  # it hangs there again


class HoldsUp(Hangs):
    """The first time, the second worker waits for the first, as it would for a sample that the other has claimed."""

    def __getitem__(self, index):
        if index == 2 and not (self.folder / "waited").exists():
            (self.folder / "waited").touch()
            self.index = 2
        return super().__getitem__(index)


def test_workers_that_waited_for_the_one_that_hung_use_up_no_restart(hung):
    loader = DataLoader(HoldsUp(4, 0, hung), 2, num_workers=2, timeout=TIMEOUT, max_errors=1, max_restarts=0)
    assert quietly(lambda: column(loader)) == [1, 2, 3]
    assert [failed.index for failed in loader.errors] == [0]
