import numpy as np
import pandas as pd

from gbtrees import GBTreesRegressor
from gbtrees.cli.main import main


def test_a_missing_value_in_a_file_of_one_column_keeps_its_row(tmp_path):
    X = pd.DataFrame({"area": [np.nan, 1.5, np.nan, 2.5, np.nan]})
    model = GBTreesRegressor(preset="plain", n_estimators=2).fit(X, [9, 1, 9, 2, 9])
    saved, data, output = (str(tmp_path / name) for name in ("m.gbt", "in.csv", "out.csv"))
    model.save(saved)
    X.to_csv(data, index=False)
    assert main(["predict", saved, data, "--output", output]) == 0
    np.testing.assert_allclose(pd.read_csv(output)["prediction"], model.predict(X))
