"""A batch stays valid for as long as anything refers to it."""

import copy
import gc
import multiprocessing
import pickle
import threading

import psutil
import pytest
import torch
from support import Values, column, run_python, with_workers, write_script

from epochless import DataLoader, cached
from epochless._loader.execution import pinning
from epochless._system import posix as system


class Large:
    def __len__(self):
        return 240

    def __getitem__(self, index):
        return torch.full((250, 250), index, dtype=torch.int32), torch.full((5000,), index), index


def holds(values, indices):
    return torch.equal(
        torch.as_tensor(values).flatten(1),
        indices[:, None].expand(-1, values[0].reshape(-1).shape[0]).to(torch.as_tensor(values).dtype),
    )


@pytest.mark.parametrize("wrap", [lambda dataset: dataset, cached])
def test_kept_batches_and_views_stay_valid(wrap):
    with DataLoader(wrap(Large()), 4, shuffle=True, **with_workers(2, persistent=True)) as loader:
        views = [(images[1:].numpy(), labels[1:]) for step, (images, _, labels) in enumerate(loader) if step < 5]
        everything = list(loader)
        assert all(holds(images, labels) for images, _, labels in loader)
    del loader
    gc.collect()
    assert all(holds(images, labels) and holds(masks, labels) for images, masks, labels in everything)
    assert all(holds(images, labels) for images, labels in views)


def test_keeping_labels_does_not_keep_images():
    before = sum(system.mappings.values()), psutil.Process().memory_info().rss
    with DataLoader(Large(), 4, **with_workers(2)) as loader:
        kept = [batch[1:] for batch in loader.steps(600)]  # 600 MB of images go by
        assert sum(system.mappings.values()) - before[0] < 20e6
        assert psutil.Process().memory_info().rss - before[1] < 600 * 160_000 + 60e6
    assert all(holds(masks, labels) for masks, labels in kept)


def test_buffers_are_recycled():
    with DataLoader(Large(), 4, **with_workers(2)) as loader:
        assert len({images.data_ptr() for images, _, _ in loader.steps(200)}) <= 12


def test_a_forked_process_keeps_its_batch():
    def check():
        torch.set_num_threads(1)  # torch's threads do not survive a fork
        moved_on.wait()
        assert holds(batch[0][0], batch[0][2])

    fork = multiprocessing.get_context("fork")
    moved_on = fork.Event()
    with DataLoader(Large(), 4, **with_workers(1)) as loader:
        batch = [next(loader.steps())]
        child = fork.Process(target=check)
        child.start()
        batch.clear()
        assert sum(1 for _ in loader.steps(20)) == 20
        moved_on.set()
        child.join()
    assert child.exitcode == 0


def test_a_collate_function_may_keep_and_reuse_batches():
    class WithPrevious:
        previous = None

        def __call__(self, samples):
            now = torch.utils.data.default_collate(samples)
            before, self.previous = self.previous or now, now
            return now[0], now[0].transpose(1, 2), now[2], before[0], before[2]

    for images, transposed, labels, earlier, earlier_labels in DataLoader(
        Large(), 4, collate_fn=WithPrevious(), **with_workers(1)
    ):
        assert holds(images, labels) and holds(transposed, labels) and holds(earlier, earlier_labels)


def test_batches_of_many_fields_and_large_pickles():
    def collate(samples):
        return [sample[1] for sample in samples], [str(number) * 1000 for number in range(500)], [torch.ones(3)] * 2

    (batch,) = DataLoader(Large(), 240, collate_fn=collate, **with_workers(1))
    assert [int(field[-1]) for field in batch[0]] == list(range(240))
    assert batch[1][499] == "499" * 1000


def test_many_indices_and_large_replies_do_not_deadlock():
    loader = DataLoader(range(1_200_000), 200_000, collate_fn=sum, prefetch_factor=4, **with_workers(1))
    assert sum(loader) == sum(range(1_200_000))


def test_lambdas_and_local_classes(start_method):
    class Local(Values):
        pass

    class Refusal(Exception):
        pass

    def collate(samples):
        if samples[0][0] == 2:
            raise Refusal("two")
        return Local(samples[0][0])

    iterator = iter(
        DataLoader(Local([1, 2]), collate_fn=collate, worker_init_fn=lambda _: None, **with_workers(1, start_method))
    )
    batch = next(iterator)
    assert (type(batch), batch.data) == (Local, 1)
    with pytest.raises(Refusal, match="two"):
        next(iterator)


def test_definitions_under_the_main_guard_reach_spawned_workers(tmp_path):
    script = write_script(
        tmp_path,
        """
        import threading, epochless
        LOCK = threading.Lock()
        def double(value):
            with LOCK:
                return value * 2
        if __name__ == "__main__":
            class Guarded:
                def __len__(self): return 2
                def __getitem__(self, index): return double(index)
            print(*epochless.DataLoader(Guarded(), None, num_workers=1, multiprocessing_context="spawn"))
        """,
    )
    assert run_python(script).stdout == "0 2\n"


@pytest.mark.parametrize("unpicklable", [threading.Lock, lambda: lambda: 0])
def test_a_batch_that_cannot_be_pickled_raises(unpicklable):
    iterator = iter(DataLoader([0, 1], collate_fn=lambda samples: samples[0] or unpicklable(), **with_workers(1)))
    with pytest.raises((TypeError, AttributeError, pickle.PicklingError), match=r"pickle|local object"):
        next(iterator)
    assert next(iterator) == 1


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda loader: pickle.loads(pickle.dumps(loader))])
def test_a_running_loader_can_be_copied(duplicate):
    with DataLoader(Values([1, 2]), **with_workers(1, persistent=True)) as loader:
        pids = column(loader, 1)
        with duplicate(loader) as twin:
            assert set(column(twin, 1)).isdisjoint(pids)
        assert (column(loader, 1), loader.step, twin.step) == (pids, 4, 4)


@pytest.mark.skipif(torch.accelerator.is_available(), reason="needs a machine without an accelerator")
@pytest.mark.parametrize("workers", [0, 2])
def test_pin_memory_without_a_gpu_warns_as_torch_does(workers):
    with pytest.warns(UserWarning, match="'pin_memory' argument is set as true but no accelerator is found"):
        assert column(DataLoader(Values([1, 2]), pin_memory=True, **with_workers(workers))) == [1, 2]


class Pinnable:
    """Stands in for page-locked memory, which needs a GPU."""

    def __init__(self, samples):
        self.images, _, self.labels = torch.utils.data.default_collate(samples)

    def pin_memory(self):
        self.images, self.thread = self.images.clone(), threading.current_thread().name
        return self


@pytest.mark.parametrize("workers", [0, 2])
def test_pinning_copies_each_batch_off_its_buffer(workers, monkeypatch):
    monkeypatch.setattr(pinning, "can_pin", lambda: True)
    monkeypatch.setattr(pinning, "_current_device", lambda: 0)
    monkeypatch.setattr(pinning, "_prepare_thread", lambda device: None)
    batches = list(DataLoader(Large(), 4, collate_fn=Pinnable, pin_memory=True, **with_workers(workers)))
    assert [label for batch in batches for label in batch.labels.tolist()] == list(range(240))
    assert all(holds(batch.images, batch.labels) for batch in batches)
    assert {batch.thread.startswith("epochless-pin") for batch in batches} == {workers > 0}


@pytest.mark.gpu
@pytest.mark.parametrize("workers", [0, 2])
def test_copies_to_a_busy_gpu_see_their_own_batch(workers):
    on_device = []
    with DataLoader(Large(), 4, pin_memory=True, **with_workers(workers)) as loader:
        for images, _, labels in loader.steps(120):
            assert images.is_pinned() and labels.is_pinned()
            torch.cuda._sleep(10_000_000)  # the copies queue up behind this while the loader runs on
            on_device.append((images.cuda(non_blocking=True), labels.cuda(non_blocking=True)))
    assert all(holds(images, labels) for images, labels in on_device)


def test_views_outlive_a_move_to_shared_memory():
    with DataLoader(Large(), 4, **with_workers(1)) as loader:
        batch = next(loader.steps())
        views = [field.numpy() for field in batch]
        for field in batch:
            field.share_memory_()
        assert sum(1 for _ in loader.steps(20)) == 20
    assert views[2].tolist() == [0, 1, 2, 3]
    assert holds(views[0], batch[2])
