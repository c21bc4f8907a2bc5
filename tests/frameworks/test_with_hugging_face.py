"""Hugging Face `datasets`, map-style and streaming."""

import pytest
from ranks import needs, server_fixture

pytestmark = needs("datasets", "PIL")
run = server_fixture("hugging_face_cases")
another_run = server_fixture("hugging_face_cases")


@pytest.mark.parametrize("case", ["results_equal_the_plain_datasets", "images_are_decoded_once", "streaming"])
def test_case(run, tmp_path, case):
    run(case, tmp_path)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_random_transform_is_never_frozen(run, tmp_path, method):
    run("a_random_transform_is_never_frozen", tmp_path, method)


def test_mapped_tables_are_not_read_and_a_second_run_hits(run, another_run, tmp_path):
    run("write_tables", tmp_path)
    run("tables_are_not_read", tmp_path, True)
    another_run("tables_are_not_read", tmp_path, False)
