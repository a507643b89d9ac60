"""Derived features."""

from dataclasses import replace
from itertools import combinations

import numpy as np

from gbtrees.data.features import Features
from gbtrees.ops import features as kinds
from gbtrees.training.booster import Member
from gbtrees.training.featurizer import Featurizer
from gbtrees.training.knobs import K
from gbtrees.training.members import join_members
from gbtrees.training.scores import with_scores
from gbtrees.training.trainer import Trainer
from gbtrees.ops.threads import parallel_map

LOG = []


def derive(trainer: Trainer, features: Features) -> Features:
    featurizer = trainer.featurizer
    columns = features.schema.columns
    probe = replace(
        trainer,
        parameters=replace(
            trainer.parameters,
            n_estimators=K.probe_rounds,
            learning_rate=K.probe_lr,
            n_iter_no_change=10,
            grow_policy="depthwise",
            max_depth=K.probe_depth,
        ),
    )

    def run(features):
        members = parallel_map(
            lambda i: probe.train(i, Member(), features, 1, lambda m: None),
            range(K.probes),
            featurizer.n_threads,
        )
        model = join_members(members, features, trainer.link)
        tested = model.trees.nodes[:, 0]
        gains = np.bincount(tested[tested >= 0], model.gains[tested >= 0], len(features))
        return np.mean([min(m.held_out_losses) for m in members]), gains

    def scored(features):
        data = featurizer.data
        buckets = featurizer.member_buckets(features, data, None, featurizer.key)[0]
        return with_scores(
            features,
            buckets,
            featurizer.loss.level_targets(data.y),
            data.weights,
            featurizer.max_bins,
        )

    loss, gains = run(features)
    by_column = gains @ features.source_shares()
    ranked = [int(j) for j in np.argsort(-by_column, kind="stable") if by_column[j] > 0]
    log = {}
    if K.arith:
        numbers = [
            j
            for j in ranked
            if columns[j].kind != "category"
            and features.n_buckets[(features.definitions == (0, j, 0)).all(1)][0] > 3
        ][: K.top]
        new = [(kind, a, b) for a, b in combinations(numbers, 2) for kind in K.ops]
        if new:
            new_loss, new_gains = run(featurizer.extend(features, new))
            best = np.argsort(-new_gains[len(features) :], kind="stable")[: K.keep]
            new_loss = run(featurizer.extend(features, [new[i] for i in best]))[0]
            log["a"] = new_loss / loss
            if new_loss < loss * K.arith:
                features, loss = featurizer.extend(features, [new[i] for i in best]), new_loss
    if K.pairs:
        categories = [j for j in ranked if columns[j].kind == "category"][: K.top_cat]
        new = list(combinations(categories, 2)) + list(combinations(categories[: K.triples], 3))
        if new:
            larger = featurizer.extend(features, [], new)
            new_loss, new_gains = run(larger)
            log["p"] = new_loss / loss
            if new_loss < loss * K.pairs:
                gains = new_gains[len(features) :].reshape(len(new), -1).sum(1)
                best = np.argsort(-gains, kind="stable")[: K.keep_pairs]
                features, loss = featurizer.extend(features, [], [new[i] for i in best]), new_loss
    if K.score:
        larger = scored(features)
        new_loss = run(larger)[0]
        log["s"] = new_loss / loss
        if new_loss < loss * K.score:
            features = larger
    LOG.append(log)
    return features
