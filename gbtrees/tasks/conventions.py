"""Where a model that was imported must go on doing as its own library does."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from gbtrees.data.stored import require_sound


class Conventions(NamedTuple):
    """The defaults are those of gbtrees."""

    threshold: float = 0.0  # the raw prediction above which the second of two classes is predicted
    # The part of each raw prediction that an offset replaces: XGBoost's `base_score`.
    replaced_base: tuple[float, ...] = ()

    @classmethod
    def from_data(cls, data: Mapping[str, Any], n_logits: int) -> Self:
        """Undo `_asdict`. Raise ValueError or TypeError unless the data is sound."""
        stored = cls(**data)
        threshold = float(stored.threshold)
        base = tuple(map(float, stored.replaced_base))
        is_sound = len(base) in (0, n_logits) and all(map(math.isfinite, (threshold, *base)))
        require_sound(is_sound, "the conventions of its library do not fit its target")
        return cls(threshold, base)
