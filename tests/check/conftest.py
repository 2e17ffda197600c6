import textwrap

import pytest

from gpupin.command.check.project import check
from gpupin.command.check.settings import KEYS, settings_for


@pytest.fixture
def checked(tmp_path, monkeypatch):
    """Write files, and check their folder in this process. A lone text is `ext.cu`."""
    monkeypatch.chdir(tmp_path)

    def run(files, select=()):
        for name, text in ({"ext.cu": files} if isinstance(files, str) else files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(text if isinstance(text, bytes) else textwrap.dedent(text).encode())
        return check(["."], settings_for(".", {**dict.fromkeys(KEYS, ()), "select": select}))

    return run
