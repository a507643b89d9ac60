"""The largest tables and targets that are taken. docs/limits.md states them."""

MAX_ROWS = 2**31 - 1  # rows' places among levels and folds are int32
MAX_COLUMNS = 2**22  # a sparse entry's cell is a uint32, with room left for derived features
MAX_CELLS = 25 * 10**10  # of a dense table; a thread's task, of some rows and features, has 19 bits
MAX_CLASSES = 10_000  # also the most labels, targets or quantiles
MAX_OFFSET = 1e4  # of one that is added to logits in training, whose float32 steps are then 0.001


def check_shape(n_rows: int, n_columns: int) -> None:
    for size, limit, what in ((n_rows, MAX_ROWS, "rows"), (n_columns, MAX_COLUMNS, "columns")):
        if size > limit:
            raise ValueError(f"The table has {size:,} {what}, more than the limit of {limit:,}.")


def check_cell_count(n_rows: int, n_columns: int) -> None:
    if n_rows * n_columns > MAX_CELLS:
        raise ValueError(
            f"{n_rows:,} rows of {n_columns:,} features are too many for one process: the limit on "
            f"their product is {MAX_CELLS:,}. Use fewer of either, or a cluster."
        )


def check_class_count(n_classes: int) -> None:
    """`n_classes` may be that of only some of the rows."""
    if n_classes > MAX_CLASSES:
        raise ValueError(
            f"y has at least {n_classes:,} classes, more than the limit of {MAX_CLASSES:,}. If it "
            "is a quantity, use GBTreesRegressor."
        )
