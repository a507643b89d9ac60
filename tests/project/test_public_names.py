"""Whatever a release offered is kept for good, so `public_names.txt` may only gain lines."""

import argparse
import inspect
from dataclasses import fields, is_dataclass
from pathlib import Path

import gbtrees
from gbtrees.cli.options import build_parser

RECORD = Path(__file__).with_name("public_names.txt")


def called(name, function):
    """Positional arguments in their order, and then each keyword."""
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    keywords = [p.name for p in parameters if p.kind is p.KEYWORD_ONLY]
    positional = [p.name for p in parameters if p.name not in keywords and p.name[0] != "_"]
    return [f"{name}({', '.join(positional)})", *(f"{name}({keyword}=)" for keyword in keywords)]


def names_in_class(name, cls):
    own = [base for base in cls.__mro__ if base.__module__.startswith("gbtrees")]
    data = {field.name for field in fields(cls)} if is_dataclass(cls) else set()
    yield from called(name, cls)
    for member in data.union(*map(vars, own)) - set(inspect.signature(cls).parameters):
        if not (member.startswith("_") or member.endswith("_request") or member == "set_params"):
            value = getattr(cls, member)
            yield from (
                called(f"{name}.{member}", value) if callable(value) else [f"{name}.{member}"]
            )


def names_in(module):
    for name in module.__all__:
        value, full = getattr(module, name), f"{module.__name__}.{name}"
        if inspect.ismodule(value):
            yield from names_in(value)
        else:
            yield from (names_in_class if inspect.isclass(value) else called)(full, value)


def flags():
    (commands,) = (a for a in build_parser()._actions if isinstance(a, argparse._SubParsersAction))
    for command, parser in commands.choices.items():
        for action in parser._actions:
            yield from (f"$ gbtrees {command} {flag}" for flag in action.option_strings)


def test_the_public_names_are_those_on_record():
    found = {name.removeprefix("gbtrees.") for name in [*names_in(gbtrees), *flags()]}
    recorded = set(RECORD.read_text(encoding="utf-8").splitlines())
    assert not recorded - found, "Programs may rely on these."
    assert not found - recorded, "Make these private, or add them to the record for good."


def test_completion_offers_no_internal_module():
    for module in (gbtrees, gbtrees.ops, gbtrees.embedding):
        assert [name for name in dir(module) if name[0] != "_"] == sorted(module.__all__)
