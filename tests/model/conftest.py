import pytest

import gbtrees


@pytest.fixture
def load(tmp_path):
    def load_bytes(data):
        (tmp_path / "model.gbt").write_bytes(data)
        return gbtrees.load(tmp_path / "model.gbt")

    return load_bytes
