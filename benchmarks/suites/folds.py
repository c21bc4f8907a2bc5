"""A pipeline that runs outside the cached dataset, against the same one inside it."""

import copy
from pathlib import Path

import torch

from .. import recipes
from ..harness import Case
from ..recipe_loaders import options
from ..report import Report, figure
from ..timing import effort, interleave, time_pass

PLACES = "fold", "with_transform"
SECONDS = 4


class Fold:
    def __init__(self, dataset, transform):
        self.dataset, self.transform = dataset, transform

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        image, label = self.dataset[index]
        return self.transform(image), label


def table_of(folder):
    import datasets

    def prepare(rows):
        return {"x": [folder.transform(image.convert("RGB")) for image in rows["image"]], "label": rows["label"]}

    files = [{"bytes": Path(path).read_bytes(), "path": None} for path, _ in folder.samples]
    table = datasets.Dataset.from_dict({"image": files, "label": folder.targets})
    return table.cast_column("image", datasets.Image()).with_transform(prepare)


def pairs(rows):
    return torch.utils.data.default_collate([(row["x"], row["label"]) for row in rows])


def cases(scale):
    for place in PLACES:
        for workload in "train", "val":
            yield Case(outside_and_inside, {"workload": workload, "place": place, "scale": scale})


def outside_and_inside(workload, place, scale):
    from epochless import DataLoader, cached

    recipe = recipes.make(workload, scale)
    folder, bare = recipe.dataset, copy.copy(recipe.dataset)
    bare.transform = None
    if place == "fold":
        outside = DataLoader(Fold(cached(bare, version=place), folder.transform), **options(recipe))
    else:
        outside = DataLoader(cached(table_of(folder), version=place), collate_fn=pairs, **options(recipe))
    with outside, DataLoader(cached(folder), **options(recipe)) as inside:
        for loader in outside, inside, outside:
            time_pass(loader)
        *seconds, slowdown = interleave(lambda: time_pass(outside), lambda: time_pass(inside), effort(SECONDS, scale))
    return {"outside": len(recipe) / seconds[0], "inside": len(recipe) / seconds[1], "share": 1 / slowdown}


def report(results):
    out = Report()
    rows = [[*map(result.get, ("place", "workload", "outside", "inside"))] for result in results]
    out.table(["place", "recipe", "samples/s there", "inside the dataset"], rows)
    for place, workload, *_ in rows:
        share = figure(results, "share", place=place, workload=workload)
        out.at_least(f"{workload}, {place}: against the pipeline inside the dataset", share, 0.9)
    return out
