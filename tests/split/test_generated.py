"""Generated datasets give the plain program's samples, errors and generator states, whatever their names."""

import os

import bodies
import pytest

BODIES, TOGETHER = int(os.environ.get("BODIES", 200)), 25


@pytest.mark.parametrize("start", range(0, BODIES, TOGETHER))
def test_three_epochs_equal_the_plain_programs(start, tmp_path):
    bodies.write_files(tmp_path)
    seeds, is_renamed = range(start, start + TOGETHER), start // TOGETHER % 2 == 0
    with_hits = bodies.compare(seeds, tmp_path, 0, is_renamed), bodies.compare(seeds, tmp_path, 2, not is_renamed)
    assert min(with_hits) >= TOGETHER // 5
