"""Sharing out a text column's SHAP value among the words of each row.

A word's *term* is what its tokens add to the text's score. It gets that term times the slope of the
trees' mean prediction in the score, and likewise for a word that the trees test by itself. What is
then left of the column's value goes to the words by the sizes of their terms.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from gbtrees.data.text import Text
from gbtrees.explain.explained_model import ExplainedModel
from gbtrees.explain.shap.attribution import Pick, shap_values
from gbtrees.explain.shap.paths import flow_of, lone_effects
from gbtrees.features.kinds.columns import TextOutputs
from gbtrees.model.model import Model
from gbtrees.ops.arrays import Array


def shap_words(explained: ExplainedModel, X: Any) -> pd.DataFrame:
    """Return a line for each word of each row, with a column of values for each output."""
    if not explained.schema.texts:
        raise ValueError("The model reads no column as text. Name one in text_features.")
    words, values = word_values(explained, X)
    names = ["value"] if values.shape[1] == 1 else list(explained.outputs)
    return pd.concat([words, pd.DataFrame(values, columns=names)], axis=1)


def word_values(
    explained: ExplainedModel, X: Any, pick: Pick = np.arange
) -> tuple[pd.DataFrame, Array]:
    """Return each word's row, column and spelling, and its values ``[word, output]``."""
    result = shap_values(explained, X, None, pick=pick)
    frames = []
    values = []
    for j, text in explained.schema.texts.items():
        name = explained.schema.names[j]
        place = result.feature_names.index(name)
        texts = result.data.iloc[:, place].astype(object).fillna("").tolist()
        totals = result.values[:, place].reshape(len(texts), -1)
        rows, words, terms = _terms(text, texts)
        direct = terms @ _slopes(explained.model, j)[: terms.shape[1]]
        sizes = abs(terms[:, : len(text.weights)]).sum(axis=1) + 1e-9
        rest = totals - np.column_stack([np.bincount(rows, term, len(texts)) for term in direct.T])
        values.append(direct + rest[rows] * (sizes / np.bincount(rows, sizes)[rows])[:, None])
        frames.append(pd.DataFrame({"row": rows, "column": name, "word": words}))
    frame = pd.concat(frames, ignore_index=True).sort_values("row", kind="stable")
    return frame.reset_index(drop=True), np.vstack(values)[frame.index]


def _terms(text: Text, texts: Sequence[str]) -> tuple[Array, Array, Array]:
    """Return each word's row and spelling, and what it adds to each score and flag.

    A text without a word gets an empty one.
    """
    tokens = text.tokenize(texts)
    n_words = tokens.spans.shape[1]
    places = text.places(tokens.hashes)
    owners = tokens.texts[places >= 0]
    words = tokens.words[:, places >= 0]
    places = places[places >= 0]
    _, pairs, counts = np.unique(
        owners * len(text.hashes) + places, return_inverse=True, return_counts=True
    )
    shares = 1 / counts[pairs]  # a token counts once, however often it occurs
    norms = np.sqrt(np.bincount(owners, text.squares[places] * shares, len(texts)).clip(1))
    parts = [*text.weights[:, places] / norms[owners], *(places == f for f in text.flags.values())]
    terms = [np.bincount(words.ravel(), np.tile(part * shares / 2, 2), n_words) for part in parts]
    rows = tokens.texts[:n_words]  # the first tokens are the words
    spelled = [texts[row][start:stop] for row, start, stop in zip(rows, *tokens.spans, strict=True)]
    empty = np.setdiff1d(np.arange(len(texts)), rows)
    padded = np.pad(np.column_stack(terms), ((0, len(empty)), (0, 0)))
    return np.append(rows, empty), np.array(spelled + [""] * len(empty), object), padded


def _slopes(model: Model, j: int) -> Array:
    """Return ``[float, output]``: how the mean raw prediction moves with a text's floats."""
    features = model.features
    ids = np.flatnonzero(features.mask(lambda x: isinstance(x, TextOutputs) and x.columns == j))
    effects = lone_effects(model.trees, flow_of(model.trees, model.covers), ids)[1]
    slopes = np.zeros((model.schema.texts[j].width, len(model.link.base)))
    for feature, effect in zip(ids.tolist(), effects, strict=True):
        if len(edges := features.edges_of(feature)):
            middles = np.interp(np.arange(len(edges) + 1) - 0.5, np.arange(len(edges)), edges)
            middles = np.array([-0.5, 0.5]) if len(edges) == 1 else middles - middles.mean()
            slope = middles @ effect[1 : len(middles) + 1] / (middles @ middles)
            block, place = features.locate(feature)
            slopes[block.output(model.schema, place)] = slope
    return slopes * model.link.scale
