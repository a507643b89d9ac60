"""The numbers that a column's text model gives: its scores, its flags and its sizes."""

from gbtrees.data.libraries import sparse
from gbtrees.data.schema import Schema
from gbtrees.data.slices import PerSlice
from gbtrees.data.table import Table
from gbtrees.features.feature_set import Definition, Features
from gbtrees.features.kinds.kind import FeatureKind
from gbtrees.ops.features import TEXT


class TextOutput(FeatureKind, code=TEXT):
    """`second` is the place in a table's block that the text model fills."""

    def of_column(self, schema: Schema, tables: PerSlice[Table], j: int) -> list[Definition]:
        return [(TEXT, j, place) for place in schema.text_places.get(j, ())]

    def is_sound(self, features: Features, first: int, second: int) -> bool:
        return second in features.schema.text_places.get(first, ())

    def name(self, features: Features, feature: int, shares: "sparse.csr_array") -> str:
        schema, (_, j, place) = features.schema, features.definitions[feature].tolist()
        return schema.texts[j].names(schema.columns[j].name)[schema.text_places[j].index(place)]

    def condition(self, features: Features, feature: int, name: str, threshold: str) -> str:
        schema, (_, j, place) = features.schema, features.definitions[feature].tolist()
        is_flag = place in schema.text_places[j][len(schema.texts[j].weights) : -2]
        return f"not {name}" if is_flag else super().condition(features, feature, name, threshold)
