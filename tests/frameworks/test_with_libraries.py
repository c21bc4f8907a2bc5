"""Libraries' inner state neither empties a cache nor keeps it out of a folder."""

import pytest
from ranks import needs, server_fixture

pytestmark = needs("transformers", "h5py", "h5netcdf", "xarray", "pandas", "torch_geometric", "requests")
run = server_fixture("library_cases")

CASES = """fast_tokenizer hdf5 hdf5_opened_lazily xarray_in_memory xarray_from_a_file xarray_that_loading_reads_whole
data_frame graphs session"""


@pytest.mark.parametrize("case", CASES.split())
def test_case(run, tmp_path, case):
    run(case, tmp_path)
