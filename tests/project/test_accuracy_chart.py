from itertools import combinations

import pandas as pd
import pytest
from matplotlib.figure import Figure
from matplotlib.image import imread

from benchmarks.accuracy.__main__ import main
from benchmarks.accuracy.chart import draw_chart, relative_figures, save_chart

RUNS = pd.DataFrame(
    [
        ("a", 0, "catboost", 4.0, 10.0),
        ("a", 1, "catboost", 12.0, 30.0),
        ("a", 0, "gbtrees", 1.0, 1.0),
        ("a", 1, "gbtrees", 3.0, 3.0),
        ("b", 0, "catboost", 4.0, 5.0),
        ("b", 0, "gbtrees", 9.0, 2.0),
        ("b", 0, "one member", 9.0, 2.0),
    ],
    columns=["table", "seed", "library", "loss", "seconds"],
)


def test_a_point_is_a_librarys_geometric_mean_over_catboosts():
    points = relative_figures(RUNS)
    assert points.index.tolist() == ["catboost", "gbtrees"]
    assert points.to_numpy().ravel() == pytest.approx([1, 1, 0.75, 0.2])


def test_close_points_get_labels_that_do_not_overlap():
    twins = [RUNS[RUNS["library"] == "gbtrees"].assign(library=x) for x in ("xgboost", "lightgbm")]
    axes = Figure(figsize=(7, 4)).add_subplot()
    draw_chart(pd.concat([RUNS, *twins]), axes)
    boxes = [label.get_window_extent() for label in axes.texts]
    assert len(boxes) == 4
    assert not any(one.overlaps(other) for one, other in combinations(boxes, 2))


def test_the_picture_is_opaque_so_that_a_dark_page_cannot_hide_its_text(tmp_path):
    save_chart(RUNS, "2 threads", tmp_path / "chart.png")
    assert (imread(tmp_path / "chart.png")[..., 3] == 1).all()


@pytest.mark.parametrize(("peer", "fault"), [("lightgbm", "add that"), ("catboost", "no folder")])
def test_a_chart_that_cannot_be_made_is_refused_before_any_fit(peer, fault, tmp_path, capsys):
    with pytest.raises(SystemExit):
        main(["--holdout", "--run", peer, "--chart", str(tmp_path / "absent" / "chart.png")])
    assert fault in capsys.readouterr().err
