"""What a fit chose by itself is told in the same words wherever the model is shown."""

from html import escape

import numpy as np
import pandas as pd
import pytest
from samples import estimator_for

RNG = np.random.default_rng(0)
ROOMS = RNG.integers(1, 4, 300)
X = pd.DataFrame(
    {
        "email": [f"{code:x}@example.com" for code in RNG.integers(2**40, size=300)],
        "layout": [f"{n} bed" for n in ROOMS],
        "built": pd.to_datetime(RNG.integers(20_000, size=300), unit="D").strftime("%d/%m/%Y"),
        "<b>town": RNG.choice(["lima", "oslo"], 300),
    }
)
Y = ROOMS + RNG.normal(size=300)
CHOICES = [
    "Left out as ids: 'email'.",
    "Read both as a category and as a number: 'layout'.",
    "Text is taken to have the day first: 'built'.",
    "Read as a category: '<b>town'.",
    "Calendar parts are added: 'built'.",
]


def test_a_verbose_fit_lists_its_choices(capsys):
    estimator_for(preset="auto", verbose=1).fit(X, Y)
    assert set(CHOICES) <= set(map(str.strip, capsys.readouterr().err.splitlines()))


def test_a_quiet_fit_writes_nothing(capsys):
    estimator_for(preset="auto").fit(X, Y)
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize(
    "page_of",
    [lambda model: model._repr_mimebundle_()["text/html"], lambda model: model.report(X).html],
    ids=["notebook", "report"],
)
def test_a_page_lists_the_choices_as_text(page_of):
    page = page_of(estimator_for(preset="auto").fit(X, Y))
    assert all(escape(choice) in page for choice in CHOICES)
