import pytest
import styles


@pytest.fixture
def root(tmp_path):
    return styles.write_files(tmp_path / "data")
