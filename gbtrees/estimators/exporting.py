"""The methods that export a fitted model."""

from typing import TYPE_CHECKING, Any

from gbtrees.data.accepts import BOOLEAN, check
from gbtrees.estimators.state import Fitted
from gbtrees.interop.onnx.export import export


class Exporting:
    if TYPE_CHECKING:

        @property
        def _fitted(self) -> Fitted: ...

    def to_onnx(self, *, offset: bool = False) -> Any:
        """The whole model, from raw columns to predictions, as an ``onnx.ModelProto``.

        It has an input of shape [N, 1] under each column's name: strings for a category, and
        doubles for numbers, booleans, and dates or durations in seconds. A model fitted on a
        matrix has the one input "X". Each input's ``doc_string`` says how to write a missing value.
        A column of ids that the model left out has no input of its own.

        A classifier's outputs are "label" and "probabilities". Any other model's is "prediction".

        Parameters
        ----------
        offset : bool, default=False
            Whether to add a last input, "offset", which is added to the raw prediction.
        """
        fitted, has_offset = self._fitted, check("offset", offset, BOOLEAN)
        model, name = fitted.fit.model, type(self).__name__
        return export(model, fitted.output, fitted.classes, has_offset, name)
