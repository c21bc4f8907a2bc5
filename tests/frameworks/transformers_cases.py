"""Run by test_with_transformers.py."""

import os
import warnings

import pytest
import torch
from ranks import same
from toys import INDEX, LABEL, PROCESS, Rows, Stream, column, content
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainerCallback, TrainingArguments

from epochless import EpochlessWarning
from epochless.integrations.transformers import EpochlessTrainerMixin

loaded = []

# With several processes on the CPU, Transformers 4 loads its optimizer onto "cpu:0", which torch does not know.
torch.serialization.register_package(11, lambda _: None, lambda storage, place: storage if place == "cpu:0" else None)


class Counted(Rows):
    def __getitem__(self, index):
        loaded.append(index)
        return super().__getitem__(index)


def collate(samples):
    rows = torch.stack(samples)
    return {"input_ids": rows[:, :2], "labels": rows[:, INDEX] % 2, "rows": rows}


class Recording(Trainer):
    def compute_loss(self, model, inputs, *arguments, **options):
        (self.seen if model.training else self.evaluated).append(inputs["rows"])
        inputs = {name: inputs[name] for name in ("input_ids", "labels")}
        return super().compute_loss(model, inputs, *arguments, **options)


class Ours(EpochlessTrainerMixin, Recording):
    pass


class Relabel(TrainerCallback):
    def __init__(self, dataset):
        self.dataset = dataset

    def on_epoch_begin(self, args, state, control, **more):
        self.dataset.label = int(state.epoch) + 1


def build(cls, folder, dataset, workers=1, **options):
    torch.manual_seed(0)
    config = BertConfig(vocab_size=32, hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8)
    arguments = TrainingArguments(
        folder,
        use_cpu=True,
        per_device_train_batch_size=2,
        dataloader_num_workers=workers,
        dataloader_persistent_workers=workers > 0,
        remove_unused_columns=False,
        disable_tqdm=True,
        report_to=[],
        **{"num_train_epochs": 3, "save_strategy": "no"} | options,
    )
    trainer = cls(BertForSequenceClassification(config), arguments, collate, dataset, eval_dataset=Rows(8))
    trainer.seen, trainer.evaluated, trainer.loader_options = [], [], {"seed": 7}
    if isinstance(dataset, Rows):
        trainer.add_callback(Relabel(dataset))
    return trainer


def training(folder):
    stock, ours = build(Recording, folder, Rows(12)), build(Ours, folder, Rows(12, fatal=5))
    stock.train()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", EpochlessWarning)
        ours.train()
    assert os.path.exists("died")
    same(column(ours.seen, INDEX), column(stock.seen, INDEX))
    share = 12 // ours.args.world_size
    same(column(ours.seen, LABEL), [1] * share + [2] * share + [3] * share)
    same(set(column(stock.seen, LABEL)), {1})

    for label in 4, 5:
        ours.eval_dataset.label = label
        assert "eval_loss" in ours.evaluate()
        same(set(column(ours.evaluated[-1:], LABEL)), {label})
    same(len(set(column(ours.evaluated, PROCESS))), 1)
    same(ours.predict(Rows(7)).label_ids.tolist(), [0, 1, 0, 1, 0, 1, 0])


def resume(folder, kind, workers, step):
    world = int(os.environ.get("WORLD_SIZE", 1))
    make = Stream if kind == "stream" else Counted
    options = {"max_steps": 9, "gradient_accumulation_steps": 2}
    whole = build(Ours, folder, make(12 * world), workers, save_strategy="steps", save_steps=step, **options)
    whole.train()
    whole.accelerator.wait_for_everyone()
    loaded.clear()
    resumed = build(Ours, folder, make(12 * world), workers, **options)
    resumed.train(resume_from_checkpoint=str(folder / f"checkpoint-{step}"))
    same(content(resumed.seen), content(whole.seen[2 * step :]))
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict())
    if workers:
        same(len(set(column(resumed.seen, PROCESS))), 1)
    else:  # of what is skipped, only the batch that opens the pass and the one read ahead
        assert len(loaded) <= 2 * (len(resumed.seen) + 2), loaded


def wrong_order(folder):
    with pytest.raises(TypeError, match="must come before the trainer"):
        type("Wrong", (Trainer, EpochlessTrainerMixin), {})
