"""Every file, name, option and command that the manual mentions exists."""

import io
import re
from contextlib import redirect_stdout
from functools import cache
from pathlib import Path

import pytest

from gbtrees.cli.options import build_parser

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)

# The user's own files, and other libraries' functions.
NOT_OURS = {"service.py", "get_inputs"}


def text_of(page):
    return page.read_text(encoding="utf-8")


def code_spans(page):
    return re.findall(r"`([^`\n]+)`", re.sub(r"```.*?```", "", text_of(page), flags=re.DOTALL))


@cache
def sources(*folders):
    return [path for folder in folders for path in (ROOT / folder).rglob("*.py")]


@cache
def source_text(*folders):
    return "\n".join(map(text_of, sources(*folders)))


@each_page
def test_the_python_files_that_a_page_names_exist(page):
    paths = [*sources("gbtrees", "benchmarks", "datasets", "docs", "tests"), ROOT / "setup.py"]
    names = {span.removeprefix("../") for span in code_spans(page)}
    files = {name for name in names if re.fullmatch(r"[\w/]+\.py", name)} - NOT_OURS
    assert [name for name in files if not any(path.match(name) for path in paths)] == []


def test_the_folders_that_the_architecture_names_exist():
    spans = code_spans(ROOT / "docs" / "architecture.md")
    folders = {span for span in spans if re.fullmatch(r"[\w/]+/", span)}
    parents = {path.parent for path in sources("gbtrees")}
    assert [name for name in folders if not any(path.match(name) for path in parents)] == []


def test_the_architecture_names_only_what_the_package_defines():
    definition = r"^\s*(?:def (\w+)|class (\w+)|(\w+)(?::| =) )"
    matches = re.findall(definition, source_text("gbtrees"), re.MULTILINE)
    defined = {name for match in matches for name in match}
    defined |= {part for path in sources("gbtrees") for part in (path.stem, path.parent.name)}
    spans = code_spans(ROOT / "docs" / "architecture.md")
    dotted = [span for span in spans if re.fullmatch(r"[\w.]+", span) and not span.endswith(".py")]
    assert {name for span in dotted for name in span.split(".")} - defined == set()


# The switching guide is about other libraries' names, and has tests of its own.
@pytest.mark.parametrize(
    "page", [page for page in PAGES if page.name != "switching.md"], ids=lambda page: page.name
)
def test_the_functions_and_parameters_that_a_page_names_occur_in_the_code(page):
    words = set(re.findall(r"\w+", source_text("gbtrees", "benchmarks", "datasets")))
    # A name is known by a call or an assignment, since tables and tests have underscores too.
    used = [re.findall(r"\b([a-z]\w*)[(=]", span) for span in code_spans(page)]
    assert {name for names in used for name in names} - words - NOT_OURS == set()


@cache
def help_of_the_commands():
    """Return that of each command that the manual shows. One that does not exist fails here."""
    commands = re.findall(r"^ {4}gbtrees (\w+)", text_of(ROOT / "docs" / "cli.md"), re.MULTILINE)
    with redirect_stdout(io.StringIO()) as printed:
        for command in commands:
            with pytest.raises(SystemExit, match="0"):
                build_parser().parse_args([command, "--help"])
    return printed.getvalue()


@each_page
def test_the_options_that_a_page_names_exist(page):
    declared = set(re.findall(r"--[a-z-]+", help_of_the_commands() + source_text("benchmarks")))
    lines = [span for span in code_spans(page) if span.startswith(("--", "gbtrees "))]
    joined = text_of(page).replace("\\\n", "")
    lines += re.findall(r"^ {4}(?:gbtrees |make |.*-m benchmarks).*", joined, re.MULTILINE)
    named = set(re.findall(r"--[a-z][a-z-]*", " ".join(lines)))
    assert named - declared == set()


@each_page
def test_the_benchmarks_that_a_page_runs_exist(page):
    modules = re.findall(r"-m (benchmarks[\w.]*\w)", text_of(page))
    for path in (ROOT / module.replace(".", "/") for module in modules):
        assert path.with_suffix(".py").exists() or (path / "__main__.py").exists()


@each_page
def test_the_make_targets_that_a_page_runs_exist(page):
    targets = re.findall(r"^([\w-]+):", text_of(ROOT / "Makefile"), re.MULTILINE)
    named = re.findall(r"(?:`|^ {4})make ([a-z][\w-]*)", text_of(page), re.MULTILINE)
    assert set(named) - set(targets) == set()
