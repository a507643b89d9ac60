"""The rules that stop boosting, on curves that are written out here."""

import math

import pytest

from gbtrees.model.record import VALIDATION, Progress
from gbtrees.training.bag import Member
from gbtrees.training.stopping import Figures, Patience, Stopping, WholeBag


def member_with(losses):
    member = Member(trees=list(range(len(losses))), rates=[1.0] * len(losses))
    member.curves[VALIDATION] = losses
    return member


def rounds_until_stop(rule, members):
    rounds = range(max(len(member.trees) for member in members))
    return next((r + 1 for r in rounds if rule.update(r, Figures.after(r, members))), None)


def patience_of(member, n_fixed=0, least=math.inf):
    return Patience(2, member, Progress(n_fixed=n_fixed, best=n_fixed, least=least))


def test_no_rule_never_stops():
    assert rounds_until_stop(Stopping(), [member_with([1, 2, 3, 4])]) is None


def test_patience_waits_for_a_later_gain():
    member = member_with([5, 4, 4.5, 3, 3.5, 3.1, 0])
    rule = patience_of(member)
    assert (rounds_until_stop(rule, [member]), rule.best_round) == (6, 4)


def test_patience_never_gives_up_the_trees_of_an_earlier_fit():
    member = member_with([1, 2, 3, 4, 5, 6, 7])
    rule = patience_of(member, n_fixed=4, least=4)
    assert (rounds_until_stop(rule, [member]), rule.best_round) == (6, 4)


def test_a_whole_bag_stops_where_its_members_do_best_in_sum():
    members = [member_with([5, 1, 2, 3, 4, 5]), member_with([9, 8, 3, 3, 3, 0])]
    rule = WholeBag(patience=2)
    assert (rounds_until_stop(rule, members), rule.best_round) == (5, 3)


@pytest.mark.parametrize(("overshoot", "n_kept"), [(1.0, 4), (1.25, 5), (3.0, 6)])
def test_a_member_keeps_a_multiple_of_its_best_round(overshoot, n_kept):
    member = member_with([5, 4, 4.5, 3, 3.5, 3.1])
    rule = patience_of(member)
    rounds_until_stop(rule, [member])
    rule.trim(member, n_fixed=0, overshoot=overshoot)
    assert len(member.trees) == len(member.rates) == n_kept
