"""Every kind of term."""

from gbtrees.model.terms.term import Term
from gbtrees.model.terms.trend import Trend

TERMS: list[type[Term]] = [Trend]
