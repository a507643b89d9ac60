import pytest

pytest.register_assert_rewrite("commanding")


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    """Commands write into the current folder, and `refusal` reads all of it."""
    monkeypatch.chdir(tmp_path)
