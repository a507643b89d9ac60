import pytest

pytest.register_assert_rewrite("commanding")


@pytest.fixture
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
