import pickle

import pytest

from gbtrees.data.errors import Cell, DataError, naming_argument


def test_an_error_keeps_its_cell_apart_and_its_message_whole():
    with pytest.raises(DataError) as caught, naming_argument("X_val"):
        raise DataError("Column 'a' holds ", Cell(2, "'x'"), ".", remedy="Drop it.", column="a")
    caught.value.count_from(100)
    error = pickle.loads(pickle.dumps(caught.value))
    assert error.args == (str(error),) == ("In X_val: Column 'a' holds 'x' in row 102. Drop it.",)
    assert (error.column, error.argument) == ("a", "X_val")
    assert "'x' in line 104." in error.worded(lambda row: f"line {row + 2}")
