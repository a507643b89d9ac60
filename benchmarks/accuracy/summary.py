"""From runs to ratios: average over the seeds, divide, and take the geometric mean over tables."""

import pandas as pd

from benchmarks.report import geometric_mean, print_table


def compare(runs: pd.DataFrame, pairs: list[tuple[str, str]]) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the figures per table and their summary, for each (contender, reference) pair."""
    loss, seconds = (
        runs.groupby(["table", "library"])[figure].mean().unstack().loc[runs["table"].unique()]
        for figure in ("loss", "seconds")
    )
    per_table = pd.DataFrame({"loss": loss["gbtrees"], "seconds": seconds["gbtrees"]})
    summary = []
    for contender, reference in pairs:
        name = f"{contender} / {reference}"
        ratios = loss[contender] / loss[reference]
        speed_ups = seconds[reference] / seconds[contender]
        per_table[name] = ratios
        if speed_ups.notna().any():
            per_table[f"speed-up, {name}"] = speed_ups
        summary.append({"comparison": name, **_summarise(ratios.dropna(), speed_ups)})
        if "predict" in runs:
            times = runs.groupby(["library", "table"])["predict"].mean()
            summary[-1]["predict speed-up"] = geometric_mean(times[reference] / times[contender])
    return per_table.reset_index(), pd.DataFrame(summary)


def _summarise(ratios: pd.Series, speed_ups: pd.Series) -> dict[str, object]:
    return {
        "loss ratio": geometric_mean(ratios),
        "wins": f"{(ratios < 1).sum()} of {len(ratios)}",
        "worst table": ratios.idxmax(),
        "worst ratio": ratios.max(),
        "speed-up": geometric_mean(speed_ups),
        "least speed-up": speed_ups.min(),
    }


def print_comparison(runs: pd.DataFrame, pairs: list[tuple[str, str]]) -> None:
    per_table, summary = compare(runs, pairs)
    print_table("gbtrees' test loss (log loss or RMSE), fit time, and loss ratios", per_table)
    if pairs:
        print_table("Geometric means over the tables (speed-ups from this run only)", summary)
    print(f"\ngbtrees' fits took {runs.loc[runs['library'] == 'gbtrees', 'seconds'].sum():.1f} s.")
