"""The scaling section: gbtrees on the tall workload, and on ten times its rows."""

from dataclasses import replace

import pandas as pd

from benchmarks.report import print_table
from benchmarks.speed.fit import time_fit
from benchmarks.speed.session import Session
from benchmarks.speed.workloads import WORKLOADS, Synthetic


def run(session: Session) -> pd.DataFrame:
    tall = WORKLOADS["tall"]
    assert isinstance(tall.data, Synthetic)
    fits = []
    for rows in [tall.data.rows, 10 * tall.data.rows] * session.repeats:
        data = replace(tall, data=replace(tall.data, rows=rows)).data_file(session)
        figures = time_fit(session, "gbtrees", data, tall.scaled_trees(session))
        fits.append({"rows": session.rows(rows), **figures})
    results = pd.DataFrame(fits).groupby("rows", as_index=False).median()
    results["time ratio"] = results["seconds"] / results["seconds"][0]
    results["memory ratio"] = results["peak MB"] / results["peak MB"][0]
    print_table("Scaling of gbtrees with the rows", results)
    return results
