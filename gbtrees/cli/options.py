"""The commands and their options."""

import argparse
from typing import Any, NoReturn

from gbtrees.cli.output import STANDARD_STREAM
from gbtrees.cli.tasks import TASKS
from gbtrees.interop.export.sql.export import DIALECTS

_DATA = "a CSV or Parquet file, a folder of Parquet files, or - for standard input"
_COLUMNS = {
    "target": "the column to predict; repeat it for several",
    "event": "for survival: 1 where the target is the time of an event, 0 where it is censored",
    "weight": "each row's weight",
    "groups": "rows that belong together: a ranking's queries, or what a hold-out keeps whole",
    "offset": "added to each row's prediction, before the link",
    "exposure": "for a log link: its logarithm is the offset",
    "id": "identifies a row: never a feature, and copied to predict's output; may be repeated",
    "drop": "not a feature; may be repeated",
    "categorical": "read as categories, whatever it looks like; may be repeated",
}
_REPEATED = ("target", "id", "drop", "categorical")


class UsageError(Exception):
    """A wrong command line."""


class _StrictParser(argparse.ArgumentParser):
    """Raises its errors, so that `main` can print them as one line."""

    def __init__(self, **settings: Any) -> None:
        # An abbreviation that works today would break when an option is added.
        super().__init__(**settings, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See {self.prog} --help.")


class _Version(argparse.Action):
    """Looks the version up only when it is asked for, since that is slow."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> NoReturn:
        from importlib.metadata import version

        print(f"gbtrees {version('gbtrees')}")
        parser.exit()


def build_parser() -> argparse.ArgumentParser:
    about = "Gradient-boosted trees on CSV and Parquet files."
    parser = _StrictParser(prog="gbtrees", description=about)
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version, and exit")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, add_options, summary in [
        ("train", _train, "fit a model and save it"),
        ("update", _update, "let a model learn from a batch of new rows"),
        ("predict", _predict, "write a model's predictions as CSV or Parquet"),
        ("evaluate", _evaluate, "score a model on rows whose target is known"),
        ("report", _report, "write an HTML page about a model and some rows"),
        ("drift", _drift, "compare rows with those that a model was trained on"),
        ("import", _import, "convert the model file of XGBoost, LightGBM or CatBoost"),
        ("export", _export, "write a model as SQL, C or ONNX, to score without Python"),
        ("info", _info, "describe a model"),
        ("manifest", _manifest, "write a train command as a dask-kubernetes manifest"),
    ]:
        add_options(commands.add_parser(name, help=summary, description=summary))
    return parser


def _train(parser: Any) -> None:
    _training(parser)
    parser.add_argument("--address", help="a running Dask scheduler to train on")


def _manifest(parser: Any) -> None:
    _training(parser)
    parser.add_argument("--name", default="gbtrees", help="the job's name (default: gbtrees)")
    parser.add_argument(
        "--volume", metavar="CLAIM", help="a persistent volume claim that holds DATA and the model"
    )
    _output(parser, "where to write the manifest")


def _training(parser: Any) -> None:
    parser.add_argument("data", metavar="DATA", help=_DATA)
    _new_model(parser)
    parser.add_argument("--task", choices=list(TASKS), help="instead of the one that is inferred")
    parser.add_argument("--config", metavar="JOB", help="a YAML or JSON job file, or JSON text")
    parser.add_argument(
        "--set",
        metavar="NAME=VALUE",
        action="append",
        default=[],
        help="a parameter of the model, which wins over the job file; may be repeated",
    )
    parser.add_argument(
        "--class-order",
        metavar="LOW,...,HIGH",
        help="for loss=ordinal: the target's labels from the lowest up, if they are text",
    )
    parser.add_argument("--validation", metavar="DATA", help="rows to stop on, such as the latest")
    _columns(parser, *_COLUMNS, required="target")
    _reading(parser)


def _predict(parser: Any) -> None:
    _model_and_data(parser)
    _output(parser, "a CSV file, or Parquet if it ends in .parquet")
    instead = parser.add_mutually_exclusive_group()
    instead.add_argument(
        "--survival-at",
        metavar="TIME",
        type=float,
        action="append",
        help="for a survival model: the chance to outlast TIME; may be repeated",
    )
    instead.add_argument(
        "--probabilities",
        action="store_true",
        help="instead of labels: one column for two classes, else a column for each class",
    )
    parser.add_argument(
        "--interval",
        metavar="COVERAGE",
        type=float,
        help="for regression: add bounds that hold this share of the targets, such as 0.9",
    )
    parser.add_argument(
        "--quantile",
        metavar="LEVEL",
        type=float,
        action="append",
        default=[],
        help="for regression: add that quantile of each row's distribution; may be repeated",
    )
    parser.add_argument(
        "--exceeds",
        metavar="LIMIT",
        type=float,
        action="append",
        default=[],
        help="for regression: add the chance that the target is above LIMIT; may be repeated",
    )
    parser.add_argument(
        "--reasons", metavar="N", type=int, help="add the N columns that moved each row most"
    )
    _columns(parser, "id", "offset", "exposure", "drop")
    _reading(parser)


def _update(parser: Any) -> None:
    _model_and_data(parser)
    parser.add_argument(
        "-o",
        "--output",
        "--model",
        metavar="OUT",
        type=_file_name,
        help="the model file to write (default: MODEL, which is replaced in one step)",
    )
    _columns(parser, "target", "event", "weight", "groups", "offset", "exposure", "drop")
    _reading(parser)


def _evaluate(parser: Any) -> None:
    _model_and_data(parser)
    parser.add_argument("--json", action="store_true", help="print JSON")
    _columns(parser, "target", "event", "weight", "groups", "offset", "exposure", "drop")
    _reading(parser)


def _report(parser: Any) -> None:
    _model_and_data(parser)
    _output(parser, "the HTML file")
    parser.add_argument(
        "--costs",
        metavar=("FALSE_POSITIVE", "FALSE_NEGATIVE"),
        type=float,
        nargs=2,
        help="for a classifier: what each mistake costs, which gives the threshold",
    )
    parser.add_argument(
        "--positive", metavar="CLASS", help="the class to flag (default: the rarer)"
    )
    _columns(parser, "target", "event", "weight", "groups", "offset", "exposure", "drop")
    _reading(parser)


def _drift(parser: Any) -> None:
    _model_and_data(parser)
    parser.add_argument(
        "--reference", metavar="DATA", help="rows to compare with, instead of those of training"
    )
    _output(parser, "a CSV file, or Parquet if it ends in .parquet")
    _columns(parser, "drop")
    _reading(parser)


def _import(parser: Any) -> None:
    parser.add_argument("source", metavar="FILE", help="what that library's save_model wrote")
    _new_model(parser)


def _export(parser: Any) -> None:
    parser.add_argument("model", metavar="MODEL")
    _output(parser, "the file to write")
    parser.add_argument(
        "--format", choices=["sql", "c", "onnx"], help="by default, the ending of --output"
    )
    parser.add_argument(
        "--offset", metavar="COLUMN", help="take an offset: in SQL, from the column of this name"
    )
    group = parser.add_argument_group("for SQL")
    group.add_argument("--dialect", choices=list(DIALECTS))
    group.add_argument("--table", help="the table or view to predict, such as sales.rows")
    group.add_argument(
        "--keep", metavar="COLUMN", action="append", help="copied to the result; may be repeated"
    )
    group.add_argument(
        "--rename",
        metavar=("COLUMN", "NAME"),
        nargs=2,
        action="append",
        help="the table's own name for a column; may be repeated",
    )
    group = parser.add_argument_group("for C")
    group.add_argument("--name", help="the start of the public identifiers (default: gbtrees)")


def _info(parser: Any) -> None:
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("--json", action="store_true", help="print JSON")


def _model_and_data(parser: Any) -> None:
    parser.add_argument("model", metavar="MODEL", help="a file from train, or from save in Python")
    parser.add_argument("data", metavar="DATA", help=_DATA)


def _new_model(parser: Any) -> None:
    words = "the model file to write"
    parser.add_argument("--model", metavar="OUT", type=_file_name, required=True, help=words)


def _output(parser: Any, words: str) -> None:
    words += " (default: standard output)"
    parser.add_argument("-o", "--output", metavar="FILE", default=STANDARD_STREAM, help=words)


def _columns(parser: Any, *roles: str, required: str = "") -> None:
    group = parser.add_argument_group("columns")
    for role in roles:
        repeats = {"action": "append", "default": []} if role in _REPEATED else {}
        group.add_argument(
            f"--{role}", metavar="COLUMN", required=role == required, help=_COLUMNS[role], **repeats
        )


def _reading(parser: Any) -> None:
    parser.add_argument("-q", "--quiet", action="store_true", help="no notes and no progress")
    group = parser.add_argument_group("for a CSV file that is ambiguous")
    group.add_argument("--separator", metavar="CHARACTER", type=_separator, help="or the word tab")
    group.add_argument("--decimal", metavar="MARK", choices=[".", ","], help="a point or a comma")
    group.add_argument("--date-order", choices=["dmy", "mdy", "ymd"], help="of day, month and year")
    group.add_argument("--encoding", help="such as cp1250")


def _file_name(text: str) -> str:
    if text == STANDARD_STREAM:
        raise argparse.ArgumentTypeError("must name a file")
    return text


def _separator(text: str) -> str:
    character = "\t" if text in ("tab", "\\t") else text
    if len(character) != 1 or not character.isascii() or character in '"\r\n':
        raise argparse.ArgumentTypeError(f"must be one ASCII character, or tab; found {text!r}")
    return character
