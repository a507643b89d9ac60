"""Every tuned value that a fit uses once its recipe is chosen.

A plan holds a `Tuning`, and a checkpoint stores the plan. So a fit resumes with the values that it
began with, whatever the defaults here have become. A field called ``parameters`` lists what a
quick fit changes among the estimator's parameters.
"""

from dataclasses import dataclass, field
from typing import Any

from gbtrees.features.block import FeatureSettings
from gbtrees.model.parameters import PLAIN

ALL_FEATURES = 2**31 - 1

# Few shallow trees: a stronger pilot would fit its own rows, and shrink their residuals.
_PILOT = PLAIN | {"n_estimators": 25, "learning_rate": 0.35, "max_depth": 4, "min_samples_leaf": 20}
_PROBE = {
    "n_estimators": 60,
    "learning_rate": 0.3,
    "grow_policy": "depthwise",
    "max_depth": 5,
    "max_leaf_nodes": None,
    "early_stopping": True,
    "validation_fraction": 0.25,
    "n_iter_no_change": 6,
}
_STUDENT = {"l2_regularization": 10.0}
_SHAPE = {"n_bags": 3, "validation_fraction": 0.2, "n_iter_no_change": 15}
_GROWTH = {
    "n_estimators": 100,
    "learning_rate": 0.25,
    "early_stopping": True,
    "n_iter_no_change": 6,
}
# The models of the spread are small, since the sizes of errors are mostly noise.
_SPREAD = PLAIN | {
    "n_estimators": 12,
    "learning_rate": 0.35,
    "max_depth": 4,
    "min_samples_leaf": 40,
    "l2_regularization": 60.0,
    "max_bins": 32,
    "early_stopping": True,
    "n_iter_no_change": 3,
}


@dataclass(frozen=True)
class SampleSizes:
    """Caps on rows. A larger sample costs time and memory, and gives a steadier estimate."""

    tiny: int = 2_000
    small: int = 4_000
    medium: int = 20_000
    large: int = 50_000
    huge: int = 200_000
    whole_tables: int = 2_000_000  # for work that keeps a few numbers of every row in one process
    values: int = 200_000  # rows times outputs, for work that is repeated in every round


@dataclass(frozen=True)
class BoostingOptions:
    """How members are boosted, apart from the estimator's parameters. The defaults are plain."""

    # Noise on the square root of each split's gain, in standard deviations of one row's step. It
    # makes members differ, and keeps them from fitting the one best threshold of their own rows.
    threshold_noise: float = 0.0
    feature_noise: float = 0.0
    feature_noise_halved_at: float = 50.0  # a round; lasting noise on the features underfits
    # An average overfits later than its members do, so each keeps this multiple of its best round.
    overshoot: float = 1.0
    level_cost: float = 0.8  # what a set of levels pays, in what chance would gain by it
    level_prior_rows: float = 10.0  # of its node's mean, with which a level is ordered
    max_unpooled_logits: int = 8  # with more, splits are searched on four random pools of them
    rounds_to_nearest_below: int = 100  # rows; random rounding would tell a row from its copies
    packs_counts_from: int = 2_000  # rows; that saves time with `min_samples_leaf`, for three bits
    # Only a tree's own features need histograms. So its splits share their random draw, which is
    # widened to at least this many features.
    fewest_tree_features: int = ALL_FEATURES
    breaks_ties: bool = False  # after a tree with no split, the next is grown on half of the rows
    hedges_features: bool = False  # half of the members also see features that no probe chose
    stops_outputs_apart: bool = False
    stops_together: bool = False  # the members stop at one round, chosen on all their hold-outs


@dataclass(frozen=True)
class RareClassSettings:
    """When a class gets a stop of its own, because the common ones would end its training."""

    share: float = 0.2  # of an even share of the rows
    fewest_rows: float = 4.5  # with fewer, its held-out loss is chance
    least_gain: float = 0.03  # of its summed loss, which may go on falling toward 0 for ever


@dataclass(frozen=True)
class SplitSettings:
    """Hold-outs, and the copies of a row, which must stay on one side of them."""

    rows_per_hashed_place: int = 32  # so that no place is empty
    fewest_hashed_rows: int = 8  # a smaller class could be held out whole
    most_chance: float = 0.05  # the expected number of a copy's equals, for each that it has
    # Columns that go together make rows coincide more often than their values' frequencies suggest.
    # That shows in equal rows with different targets, beyond this share of what chance would give.
    most_disagreement: float = 0.1
    least_copies: float = 0.01  # of the rows, for copies to shape hold-outs
    least_copies_of_a_class: float = 0.1
    most_distinct_aggregates: float = 0.9  # of the rows, for weights to be counts of classes


@dataclass(frozen=True)
class OutlierSettings:
    """When a target is named in a warning, as perhaps mistyped."""

    most_outliers: int = 3  # at each end; more are taken to be real
    share_of_error: float = 0.95  # that it would make alone


@dataclass(frozen=True)
class LevelSettings:
    """Which categories are ids, and which levels a text column keeps."""

    fewest_ids: int = 20  # among fewer rows, any category may fail to repeat
    most_repeated_ids: float = 0.1  # of the rows
    common_level_rows: int = 8  # a column with such a level is not one of ids
    blanks_p_value: float = 5e-4  # for having an id at all to tell of the target
    most_text_levels: int = 5_000  # these two bound the model's size; its words speak for the rest
    longest_text_level: int = 120


@dataclass(frozen=True)
class EntitySettings:
    """Which numbers may be codes, and how many rows are trained on as if their entity were new."""

    fewest_levels: int = 7
    fewest_codes: int = 20  # splits by size soon tell fewer values apart
    least_roughness: float = 5.0  # standard errors, by which neighbouring codes differ
    least_rough_share: float = 0.5  # of how much any two differ
    # Sets of levels do better alone than beside statistics, unless the levels or the rows are many.
    most_levels_by_sets: int = 255
    most_rows_by_sets: int = 10_000
    # More new rows give new entities better predictions, and known ones worse.
    fewest_open_levels: int = 100  # fewer are mostly all that there are, such as states or models
    least_new_share: float = 0.1
    most_new_share: float = 0.25
    least_count_correlation: float = 0.4  # of levels' counts and targets, for the most to be new
    least_count_evidence: float = 3.0  # that correlation, in standard errors
    new_share_of_groups: float = 0.5  # the user has said that new ones are what counts
    most_shared_repeats: float = 0.1  # of levels that groups share, for a column to name them
    least_agreement: float = 3.0  # standard errors, for a group's earlier rows to be its history


@dataclass(frozen=True)
class TextSettings:
    """The ridge regressions on a text column's tokens."""

    n_folds: int = 5  # more make training rows' scores more like those of new rows, but cost time
    most_tokens: int = 60_000  # these two bound the model's size
    most_weights: int = 300_000
    longest_short_text: int = 150  # characters on average, for runs of them to be tokens too
    penalties: tuple[float, ...] = (16.0, 4.0, 1.0, 0.25)  # tried while the scores improve
    n_steps: int = 10  # of conjugate gradients, for each penalty
    most_flags: int = 8  # words that trees may test by themselves
    most_tag_flags: int = 32
    fewest_flag_rows: int = 20
    flag_margin: float = 6.0  # squared standard errors, beyond the most that chance gives
    farthest_target: float = 6.0  # standard deviations, to which targets are clipped
    most_distinct_names: float = 0.9  # of the rows; texts that repeat more are each in one fold
    commonest_name: float = 1.0  # times the mean rows of a text; a commoner one is in every fold
    likeness_of_repeats: float = 0.5  # how much of a name's first row each further one repeats
    most_prefixes: float = 0.1  # of the texts, once their digits are gone, for those to be counters
    widest_serial_gap: int = 3  # counters that repeat must also have gaps of at most this, ...
    least_narrow_gaps: float = 0.75  # ... between so many of their numbers
    tested_texts: int = 10_000
    # Standard errors by which a column must tell of the target. Most short texts that never repeat
    # are ids, and prose seldom is.
    least_evidence: float = 4.0
    least_evidence_of_prose: float = 2.0
    prose_words: int = 5
    least_likeness: float = 0.98  # of the scores of two models that were learned from the same rows


@dataclass(frozen=True)
class PilotSettings:
    """The quick model whose residuals the statistics of large categories average."""

    parameters: dict[str, Any] = field(default_factory=_PILOT.copy)
    most_rows: int = 30_000
    least_weight: float = 0.05  # a row with hardly any Hessian would ask for a boundless step


@dataclass(frozen=True)
class ProbeSettings:
    """The quick fits that judge derived features. Larger ones judge better, and take longer."""

    parameters: dict[str, Any] = field(default_factory=_PROBE.copy)
    large_tree_leaves: int = 63
    few_rows: int = 4_000  # below this, every row is held out by one member
    fewest_labels: int = 100  # a verdict on fewer rows of classes is mostly chance
    noise: float = 0.5  # over the root of the rows: the gain that chance alone often shows
    least_gain: float = 0.005  # of the held-out loss; arithmetic adds many features, so needs twice
    clear_harm: float = 4.0  # times the least gain: features that lose so much are not even spare
    most_score_inputs: int = 400
    top_numbers: int = 12  # columns whose pairs are candidates for arithmetic
    kept_arithmetic: int = 32
    spare_arithmetic: int = 16  # each spare feature costs time in every prediction
    sifting_rows: int = 8_000  # these three size the probe that ranks some 200 candidates
    sifting_bins: int = 31
    sifting_rounds: int = 30
    top_for_pairs: int = 8  # categories whose combinations are candidates
    top_for_triples: int = 5
    most_statistics: int = 96  # among those candidates
    kept_combinations: int = 16
    top_for_equalities: int = 64
    fewest_equal_rows: int = 10  # and unequal ones, and distinct values among the equal
    kept_equalities: int = 32  # many, since one may tell something only together with another


@dataclass(frozen=True)
class DescentSettings:
    """The training of any network."""

    warm_up: float = 0.05  # of the steps
    n_checks: int = 25  # of the held-out loss
    patience: float = 0.2  # of the steps, beyond twice as many as the best weights took


@dataclass(frozen=True)
class NetworkSettings:
    """The training of a member that is a network. More steps fit better, and take longer."""

    most_inputs: int = 96
    batch_rows: int = 128
    epochs: int = 100
    fewest_steps: int = 400
    most_steps: int = 6_000
    least_rate: float = 0.01  # the rate rises with the steps, since a longer run can afford noise
    most_rate: float = 0.03
    decay_rows: float = 40.0  # over the number of rows, it is the weight decay


@dataclass(frozen=True)
class BlendSettings:
    """The weights of several bags: see `gbtrees.training.weighing`."""

    n_picks: int = 16  # weights are multiples of its inverse; finer ones fit the held-out rows
    first_picks: int = 2  # that the first bag has for certain, against overfitting few of those
    # Factors on all the trees of many classes, whose averaged logits are often too timid.
    temperings: tuple[float, ...] = (1.0, 1.04, 0.96, 1.08, 1.12, 1.16, 1.2)
    longest_odds: float = 100.0  # times the rows, that a bag may give a student against a class
    # For a student. These are inverse variances.
    prior: float = 80.0  # that weights are equal; with less, a small table misleads them
    total_prior: float = 10.0  # that those of a classifier add up to 1


@dataclass(frozen=True)
class TeacherSettings:
    """The models that only a student learns from."""

    fewest_rows: int = 100
    most_logits: int = 32
    # The links from estimated shares to logits, among which held-out rows choose.
    bends: tuple[float, ...] = (0.01, 0.03, 0.1)
    factors: tuple[float, ...] = (0.8, 1.0, 1.2, 1.5, 2.0)


@dataclass(frozen=True)
class ProcessSettings:
    """A Gaussian process. Its time is cubic in the rows of a batch, and of an expert."""

    exact_rows: int = 4_000
    cell_rows: int = 700
    expert_rows: int = 1_800
    batch_rows: int = 500
    n_steps: int = 120
    rate: float = 0.25
    first_scales: tuple[float, ...] = (0.3, 0.74, 0.6)  # of the components, from smooth to rough
    first_variances: tuple[float, ...] = (1.0, 0.4, 0.2)
    # Inverse variances. Weak priors fit the rows so well that leaving one out flatters the process.
    prior: float = 0.25
    scale_prior: float = 4.0
    mixing_prior: float = 5.0
    mixing_rate: float = 0.04
    rows_per_mixed_pair: int = 60  # of coordinates


@dataclass(frozen=True)
class DeepSettings:
    """A deep network. The noisier the targets, the sooner it overfits, so the more it is held back.

    The *noise* is the share of the targets' variance that the first bag leaves.
    """

    n_layers: int = 3
    n_units: int = 128
    most_waved: int = 24  # coordinates that are also read through waves
    n_waves: int = 8  # for each of those
    n_mixtures: int = 4  # of each one's waves
    frequency: float = 3.0  # the deviation of the first ones
    rate: float = 0.02
    fewest_steps: int = 1_500
    most_steps: int = 2_500
    epochs: int = 60
    low_noise: float = 0.1  # above this, there are fewer steps
    least_decay: float = 0.1
    decay_rows: float = 4_000.0  # times the noise, over the number of rows


@dataclass(frozen=True)
class StudentSettings:
    """The trees that stand for a blend, and their synthetic rows. More of both follow it closer."""

    parameters: dict[str, Any] = field(default_factory=_STUDENT.copy)
    most_rows: int = 200_000  # real ones
    most_values: int = 20_000_000  # rows times columns or features
    rows_per_root: float = 1_800.0  # of the number of real rows
    # With fewer synthetic rows for each real one, a student cannot learn as much. So those rows
    # stay closer to the real ones, and it has less of the first bag's own noise to undo.
    ample_rows: float = 50.0
    least_breadth: float = 0.25  # the share of `n_neighbours`, `overshoot` and `stranger_share`
    least_first_weight: float = 0.6
    trees_per_tree: float = 0.15  # of the first bag, which bounds the time to predict
    most_trees: int = 600
    total_rate: float = 30.0  # of all its trees, so that few of them each do more
    least_rate: float = 0.2
    most_rate: float = 0.5
    most_features: int = 48  # of single columns
    derived_features: int = 32
    least_hessian: float = 0.1  # of the mean, so that rows of a sure class keep their order
    n_neighbours: int = 40
    overshoot: float = 0.5  # beyond either row of a pair, in their distance
    stranger_share: float = 0.1  # of the values, which are taken toward any row
    new_share: float = 0.02  # of a large category's levels, which are made unseen


@dataclass(frozen=True)
class FinishingSettings:
    """What is learned after the trees."""

    most_donor_columns: int = 100  # among which a blank's donor is looked for
    fewest_donor_rows: int = 30
    least_donor_correlation: float = 0.7  # below this, a guess is worse than trees' own averaging
    fewest_marginal_rows: int = 20  # with fewer, a key's statistics are not worth its room
    shuffled_values: int = 8_000  # rows times logits, on which a large category's gain is tested
    fewest_shuffled_rows: int = 1_000
    most_shuffled_columns: int = 32  # the others get the middle discount of these
    least_discount: float = 0.05  # so that weak columns keep their order
    remembered_rows: int = 64  # that the held-out rows count as, among a stream's latest


@dataclass(frozen=True)
class CalibrationSettings:
    """Intervals and survival curves."""

    parameters: dict[str, Any] = field(default_factory=_SPREAD.copy)
    fewest_spread_rows: int = 100
    most_columns: int = 16
    most_levels: int = 1_000  # a level's statistics would be stored, but rest on a row or two
    # From so many rows, predictions are calibrated in so many ranges.
    band_rows: tuple[int, ...] = (0, 300, 500, 4_000)
    band_counts: tuple[int, ...] = (1, 3, 5, 10)
    # What a blank costs is measured for the strongest columns. More rows make that less noisy.
    blanked_rows: int = 64
    most_blanked_columns: int = 8
    least_blanked_share: float = 0.02  # of the gain
    fewest_held_events: int = 100  # with fewer, the baseline hazard is taken from training rows


@dataclass(frozen=True)
class TimeColumnSettings:
    """When a column of dates orders the rows, and which of its dates are strays."""

    fewest_rows: int = 48
    fewest_times: int = 8  # for a column to be found
    fewest_forecast_times: int = 3  # with two, a forecast is worse than the ordinary trees
    most_blanks: float = 0.05
    least_order: float = 0.9  # of the steps from a row to the next, for the rows to be sorted
    most_unordered_years: float = 15.0  # dates of birth span more
    least_final_share: float = 0.03  # of the rows, in the last tenth of the period
    stray_share: float = 0.05  # of the rows at either end, which may be strays
    stray_gap: float = 0.5  # of the period of the others, beyond which they are
    stray_steps: int = 16  # of a forecast's level: the least such gap in a stream's batch


@dataclass(frozen=True)
class ForecastSettings:
    """The level of each series, the trees of its shape, and their blend with the ordinary trees."""

    most_rows: int = 500_000
    most_logits: int = 16  # with more there is no level
    # Series. More columns tell more of them apart, but leave each fewer rows.
    most_series: int = 20_000
    most_series_columns: int = 3
    usual_series_rows: int = 12
    fewest_series_rows: int = 6
    least_series_gain: float = 0.03  # of the variance that is left
    # The level. A finer grid follows the last days more closely, and their luck too.
    most_steps: int = 400
    most_cells: int = 200_000  # series times steps
    cells_per_row: int = 4  # more would be nearly all empty
    shock_spans: tuple[float, ...] = (1 / 256, 1 / 64, 1 / 16, 1 / 4)  # timescales, in periods
    slope_spans: tuple[float, ...] = (0.25, 16.0)
    brief_span: float = 0.03  # of the period: quicker moves are left to the shape
    longest_lag: float = 0.5  # of the period; longer ones rest on a single pair of stretches
    variogram_half_life: float = 0.35  # periods
    lasting_log_odds: float = 2.0  # that a shock never wears off, before the rows are seen
    lasting_doubt: float = 1.0  # taken off those, for each such shock in the history
    volatility_span: float = 0.08  # of the period, over which the size of errors is averaged
    volatility_prior: float = 4.0  # steps
    mild_volatility: float = 2.0  # the logarithm of a factor on the variance that is ignored
    least_noise: float = 0.02  # of the change over one step
    newcomer_factor: float = 4.0  # on the variance among levels; more shrinks a short series less
    linear_passes: int = 2
    passes: int = 3  # under a link
    slip_share: float = 0.01  # a row counts as at most so many ranges beyond these quantiles
    slip_ranges: float = 3.0
    most_covariates: int = 8
    clock_correlation: float = 0.95  # with the time, from which a feature only tells the time
    n_waves: int = 4  # of each cycle, which are fitted beside the level
    fewest_years: float = 1.05  # for a season to be told from a trend
    fewest_cycles: float = 1.95  # of a day or a week
    # The shape.
    parameters: dict[str, Any] = field(default_factory=_SHAPE.copy)
    haste: float = 2.0  # on the learning rate
    half_life: float = 0.3  # of a row's weight, in periods
    n_stretches: int = 100  # that are held out whole
    # Forward trials, in shares of the rows.
    origins: tuple[float, ...] = (0.55, 0.7, 0.85)
    reach: float = 0.25
    quick_rate: float = 0.3
    most_quick_rounds: int = 100
    # A few trials say little, so the weight of the ordinary trees is held near its usual value.
    ordinary_weight: float = 0.25
    weight_penalty: float = 2.0  # against the logarithm of the trials' loss
    # Intervals. The trials rest on a few courses of the level, so they show too little of its risk.
    unforeseen_factor: float = 2.0
    least_widening: float = 0.5  # of a row's variance, over one period


@dataclass(frozen=True)
class StreamSettings:
    """How `partial_fit` learns, and how it judges what it has learned."""

    # For each pace, in Newton steps of a typical recent row; and the rows that it remembers.
    rates: tuple[float, ...] = (0.3, 2.0)
    memory_rows: tuple[float, ...] = (20_000.0, 3_000.0)
    rate_under_link: float = 0.3
    pace_rows: int = 200  # over which the size of a typical gradient is taken
    # The blend of the frozen leaves and the paces. A longer memory is steadier, but slower to turn.
    prior_weights: tuple[float, ...] = (0.125, 0.5, 0.375)
    freedom: float = 1.5  # how far the weights are expected to lie from those
    remembered_rows: int = 500  # half-lives, of which the longer counts
    remembered_batches: int = 10
    runs_per_batch: int = 8
    fewest_run_rows: int = 16
    # New trees.
    parameters: dict[str, Any] = field(default_factory=_GROWTH.copy)
    most_trees: int = 2_000  # in all, which bounds the model's size
    fewest_rows: int = 32
    latest_rows: int = 1_000  # that trees for a change are grown on
    least_wait: int = 128  # rows between two attempts
    most_wait: int = 4_096
    rise: float = 1.5  # of the squared gradients over their usual size, which calls for an attempt
    held_share: float = 0.25
    least_improvement: float = 2.0  # standard errors on the held-out rows, to go on trial
    first_trial_weight: float = 0.5
    least_trial_weight: float = 0.2  # to be kept
    most_copies: int = 8  # of a feature, each with its own buckets
    fewest_beyond: int = 8  # rows that vary within an outermost bucket, for it to need more
    share_beyond: float = 0.1
    rows_per_key: int = 30  # with fewer, a row that was taken in sees its target in the statistics
    fewest_refitted: int = 8  # new rows, for a stream that began small
    logged_batches: int = 1_000


@dataclass(frozen=True)
class TimeSettings:
    """How a time limit is shared out. Each is a share of the time that is left."""

    probes: float = 0.3
    finishing: float = 0.04
    past_trees: float = 0.5  # if a forecast is to follow
    worth_starting: float = 0.6  # of the time that the quickest bag so far has taken


@dataclass(frozen=True)
class Tuning:
    """All of the above."""

    tiny_rows: int = 100  # below this a weight of k means k copies, and the rows' order is ignored
    samples: SampleSizes = field(default_factory=SampleSizes)
    plain_options: BoostingOptions = field(default_factory=BoostingOptions)
    rare_classes: RareClassSettings = field(default_factory=RareClassSettings)
    splits: SplitSettings = field(default_factory=SplitSettings)
    outliers: OutlierSettings = field(default_factory=OutlierSettings)
    levels: LevelSettings = field(default_factory=LevelSettings)
    entities: EntitySettings = field(default_factory=EntitySettings)
    text: TextSettings = field(default_factory=TextSettings)
    features: FeatureSettings = field(default_factory=FeatureSettings)
    pilot: PilotSettings = field(default_factory=PilotSettings)
    probes: ProbeSettings = field(default_factory=ProbeSettings)
    descent: DescentSettings = field(default_factory=DescentSettings)
    network: NetworkSettings = field(default_factory=NetworkSettings)
    blend: BlendSettings = field(default_factory=BlendSettings)
    teachers: TeacherSettings = field(default_factory=TeacherSettings)
    process: ProcessSettings = field(default_factory=ProcessSettings)
    deep: DeepSettings = field(default_factory=DeepSettings)
    student: StudentSettings = field(default_factory=StudentSettings)
    finishing: FinishingSettings = field(default_factory=FinishingSettings)
    calibration: CalibrationSettings = field(default_factory=CalibrationSettings)
    dates: TimeColumnSettings = field(default_factory=TimeColumnSettings)
    forecast: ForecastSettings = field(default_factory=ForecastSettings)
    stream: StreamSettings = field(default_factory=StreamSettings)
    time: TimeSettings = field(default_factory=TimeSettings)
