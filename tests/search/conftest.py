import pytest

from fbeta_tuner.storage.sqlite import SQLiteStorage


@pytest.fixture
def storage():
    storage = SQLiteStorage()
    storage.prepare_for_writing()
    yield storage
    storage.close()
