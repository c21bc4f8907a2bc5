"""timm's datasets and loaders, MONAI's MetaTensor, and transforms that keep generators of their own."""

import pytest
from ranks import needs, server_fixture

pytestmark = needs("timm", "monai", "albumentations")
run = server_fixture("vision_cases")


@pytest.mark.parametrize(
    "case",
    [
        "timm_transform_is_lifted",
        "meta_tensors_keep_their_metadata",
        "seed_reaches_their_transforms",
        "seed_reaches_a_script_level_pipeline",
        "monais_loader_takes_a_cache",
    ],
)
def test_case(run, tmp_path, case):
    run(case, tmp_path)


@pytest.mark.parametrize("prefetcher", [False, True])
def test_from_loader_takes_over_timms_loader(run, tmp_path, prefetcher):
    run("timm_loader_is_taken_over", tmp_path, prefetcher)
