"""``gbtrees import``: another library's model file as one of ours."""

from argparse import Namespace

from gbtrees.cli.files import STANDARD_STREAM, check_output, naming_output
from gbtrees.estimators.importing import import_model


def import_file(options: Namespace) -> None:
    if options.model == STANDARD_STREAM:
        raise ValueError("--model must name a file.")
    check_output(options.model, [options.source])
    model = import_model(options.source)
    with naming_output(options.model):
        model.save(options.model)
