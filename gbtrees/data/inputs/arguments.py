"""The arguments that hold rows, and the settings by which an estimator reads them."""

from typing import Any, NamedTuple

from gbtrees.data.disk.sources import column_names, is_source, positions_of, spooled
from gbtrees.data.inputs.containers import split_column
from gbtrees.data.inputs.reading import read_table
from gbtrees.data.inputs.row_order import require_same_order
from gbtrees.data.schema import Schema
from gbtrees.data.table import Table


class RowArguments(NamedTuple):
    """Some rows as the user gave them."""

    X: Any
    y: Any
    sample_weight: Any = None
    groups: Any = None
    offset: Any = None
    suffix: str = ""  # that the arguments' names have in errors

    def by_name(self) -> dict[str, Any]:
        """Return the arguments under the names that the user knows."""
        return {name + self.suffix: getattr(self, name) for name in self._fields[:-1]}

    def with_source_read(self, shows_progress: bool = False) -> "RowArguments":
        """Return the rows with any source read, and the columns that the others name moved out."""
        if not is_source(self.X):
            return self
        names = column_names(self.X)
        named = {
            field: positions
            for field in self._fields[1:-1]
            if (positions := positions_of(names, getattr(self, field), field + self.suffix))
        }
        frame, taken = spooled(self.X, shows_progress), {j for own in named.values() for j in own}
        features = frame.select([j for j in range(len(names)) if j not in taken])
        arguments = {field: frame.select(own).as_argument() for field, own in named.items()}
        return self._replace(X=features.loaded_if_small(), **arguments)

    def require_same_order(self) -> None:
        """Refuse pandas arguments whose indexes and positions match the rows differently."""
        require_same_order(**self.by_name())


class Reader(NamedTuple):
    """How one estimator reads rows."""

    owner: str  # its name, for errors
    on_unseen: str = "ignore"
    needs_groups: bool = False
    group_column: str | int | None = None

    def read(self, X: Any, schema: Schema) -> Table:
        """Return `X` as it was read in `fit`, without any column of groups."""
        column = self.group_column
        if is_source(X):
            X = spooled(X).loaded_if_small()
        is_by_position = column is not None and not (schema.named and isinstance(column, str))
        if is_by_position and _width(X) == len(schema.names) + 1:
            X = split_column(X, column, "group_column")[0]
        return read_table(X, schema, self.on_unseen, owner=self.owner)

    def with_groups(self, given: RowArguments) -> RowArguments:
        """Return the rows with their column of groups moved out of `X`."""
        X, groups = given.X, given.groups
        if self.group_column is not None:
            X, column = split_column(X, self.group_column, "group_column")
            groups = column if groups is None else groups
        if groups is None and self.needs_groups:
            raise ValueError(
                f"A ranker needs each row's query. Pass groups{given.suffix}, with an id for each "
                "row, or set group_column."
            )
        return given._replace(X=X, groups=groups)


def _width(X: Any) -> int | None:
    if isinstance(X, list | tuple):
        return len(X[0]) if X and isinstance(X[0], list | tuple) else None
    return getattr(X, "shape", (None,))[-1]
