import subprocess
import sys

import pytest

from tests.support.processes import REPOSITORY


@pytest.mark.parametrize("name", ["thread_pool", "lazy_parent", "outlived_timeout"])
def test_an_example_runs_as_a_file_from_any_folder(name, tmp_path):
    command = [sys.executable, REPOSITORY / "examples" / f"{name}.py", "fixed"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "No findings.\n"), done.stderr
