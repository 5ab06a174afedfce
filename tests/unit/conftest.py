import random
import sys

import pytest

from spanguard.cli.main import main


@pytest.fixture(autouse=True)
def same_jitter():
    """Retries wait for a random time, which would make each run of a test a different one."""
    random.seed(0)


@pytest.fixture
def check(tmp_path, monkeypatch, capsys):
    """Runs `check` on a file with this content, for its status, output and errors."""

    def run(content, *flags):
        (path := tmp_path / "traces").write_bytes(content)
        monkeypatch.setattr(sys, "argv", ["spanguard", "check", str(path), *flags])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run
