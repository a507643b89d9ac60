"""A whole model as one C file, with a function that predicts one row."""

import re
from collections.abc import Sequence

import numpy as np

from gbtrees.data.cells import level_text
from gbtrees.data.schema import Column
from gbtrees.data.text import GAP, Text
from gbtrees.interop.export.c import functions
from gbtrees.interop.export.c.literals import (
    braced,
    item_type,
    literals,
    number_literal,
    text_literal,
)
from gbtrees.interop.export.scalar.forest import Forest
from gbtrees.interop.export.scalar.inputs import Input
from gbtrees.interop.export.scalar.model import ScalarModel, express_model
from gbtrees.interop.export.scalar.program import Scalar, Type, needed_by
from gbtrees.model.model import Model
from gbtrees.ops.arrays import Array

_TYPES = {"truth": "int", "integer": "int64_t", "float": "double", "text": "text"}
_INFIX = {"+": "+", "-": "-", "*": "*", "/": "/", "//": "/", "%": "%", "and": "&&"}
_INFIX |= {"<": "<", "<=": "<=", "==": "=="}
_TEMPLATES = {
    "not": "!{}",
    "floor": "floor({})",
    "exp": "exp({})",
    "log": "log({})",
    "is_nan": "isnan({}) != 0",
    "where": "{} ? {} : {}",
    "single": "(float){}",
    "trim": "trim({})",
    "lower": "lower({})",
}
_FUNCTIONS = {"trim": functions.TRIM, "lower": functions.LOWER}
_READINGS = {
    "number": "numbers[{0}]",
    "seconds": "numbers[{0}]",
    "is_instant": "1",
    "integer": "texts[{0}] ? strtoll(texts[{0}], NULL, 10) : 0",
    "text": "whole_text(texts[{0}])",
    "is_blank": "texts[{0}] == NULL",
}
_SIGNATURE = "int {name}_predict(const double *numbers, const char *const *texts, double *outputs)"
_HEAD = """\
/* A model of gbtrees, in C99. Link it with the mathematical library (-lm).
 *
 *     {signature};
 *
 * predicts one row. Column j of {name}_columns is given as numbers[j], which is NAN for a blank,
 * or as texts[j], which is UTF-8, and NULL for a blank. A date is in seconds since 1970-01-01 UTC.
 * An array that no column is in may be NULL. It writes a double for each of {name}_outputs, and
 * returns the place of the likeliest among {name}_classes, if there are any, or else 0.
 * It allocates nothing, and any number of threads may call it at once.
 */
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#if defined(__FAST_MATH__) || (defined(__FINITE_MATH_ONLY__) && __FINITE_MATH_ONLY__)
#error "A blank is NAN, so compile this without -ffast-math."
#endif

{signature};
"""


def export(model: Model, name: str, has_offset: bool) -> str:
    """Return the source. Its public identifiers start with `name`."""
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name)):
        raise ValueError(f"name must be an identifier of C, such as 'churn'; found {name!r}.")
    task = model.task
    offset_names = [f"offset_{k}" for k in range(task.n_targets)] if has_offset else []
    expressed = express_model(model, offset_names)
    outputs = list(expressed.predictions.values())
    has_classes = task.classes is not None and not task.is_multilabel
    decisions = list(expressed.decisions.values()) if has_classes else []
    source = _Source()
    for scalar in needed_by(outputs + decisions):
        source.compute(scalar)
    statements = [
        "(void)numbers;",
        "(void)texts;",
        *source.statements,
        *(f"outputs[{k}] = {_name_of(scalar)};" for k, scalar in enumerate(outputs)),
        f"return (int){_name_of(decisions[0])};" if decisions else "return 0;",
    ]
    signature = _SIGNATURE.format(name=name)
    return "\n".join(
        [
            _HEAD.format(name=name, signature=signature),
            _describe(name, expressed, task.labels if has_classes else []),
            *source.functions,
            *source.tables,
            *source.ensembles,
            f"\n{signature} {{",
            *(f"    {statement}" for statement in statements),
            "}\n",
        ]
    )


def _describe(name: str, expressed: ScalarModel, classes: Sequence[object]) -> str:
    """Return the public arrays of names. Those are in strings, and never in a comment."""
    lines = [f"const int {name}_n_columns = {len(expressed.columns)};"]
    lines.append(f"const char *const {name}_columns[] = {{")
    for position, column in enumerate(expressed.columns):
        lines.append(f"    {text_literal(column.name)}, /* {_place_of(position, column)} */")
    lines.append("};")
    lines.append(f"const int {name}_n_outputs = {len(expressed.predictions)};")
    for noun, texts in {"outputs": expressed.predictions, "classes": classes}.items():
        if items := [text_literal(level_text(text)) for text in texts]:
            lines.append(f"const char *const {name}_{noun}[] = {{{', '.join(items)}}};")
    return "\n".join(lines)


def _place_of(position: int, column: Column) -> str:
    if column.is_id:
        return "not read"
    if column.vector_length:
        return f"texts[{position}], as a list in JSON"
    if column.kind == "category":
        return f"texts[{position}]"
    if column.kind != "number":
        return f"numbers[{position}], in seconds"
    return f"texts[{position}], as digits" if column.origin else f"numbers[{position}]"


def _name_of(scalar: Scalar) -> str:
    return f"({number_literal(scalar.setting)})" if scalar.is_constant else f"v{scalar.number}"


class _Source:
    """The parts of a file, which grow as scalars are computed."""

    def __init__(self) -> None:
        self.functions: dict[str, None] = {}  # in the order in which they are first needed
        self.tables: list[str] = []
        self.ensembles: list[str] = []  # the functions that read their own tables
        self.statements: list[str] = []

    def compute(self, scalar: Scalar) -> None:
        """Add the statements for a scalar whose operands have been computed."""
        if scalar.operator == "trees":
            self._add_trees(scalar, scalar.setting)
        elif scalar.operator == "words":
            self._read_words(scalar, scalar.setting)
        elif not scalar.is_constant:
            declaration = f"const {_TYPES[scalar.type]} {_name_of(scalar)}"
            self.statements.append(f"{declaration} = {self._expression(scalar)};")

    def _expression(self, scalar: Scalar) -> str:
        operator = scalar.operator
        setting = scalar.setting
        operands = list(map(_name_of, scalar.operands))
        if operator in _INFIX:
            return f" {_INFIX[operator]} ".join(operands)
        if operator in _TEMPLATES:
            self._need(_FUNCTIONS.get(operator))
            return _TEMPLATES[operator].format(*operands)
        if operator == "dot":
            factors = literals(setting.astype(np.float64))
            return " + ".join(map("{} * {}".format, operands, factors))
        if isinstance(setting, Input):
            self._need(functions.TEXT if setting.reading == "text" else None)
            return _READINGS[setting.reading].format(setting.position)
        (operand,) = operands
        if operator == "cast":
            return (
                f"{operand} != 0" if scalar.type == "truth" else f"({_TYPES[scalar.type]}){operand}"
            )
        if operator == "number_in":
            self._need(functions.NUMBER_IN)
            return f"number_in({operand}, '{setting}')"
        if operator == "element":
            self._need(functions.NUMBER_IN)
            self._need(functions.ELEMENT)
            return f"element({operand}, {setting})"
        if operator == "item":
            return f"{operand}[{setting}]"
        if operator == "pick":
            return f"{self._array(setting)}[{operand}]"
        if operator == "position":
            function, keys = self._search(scalar.operands[0].type, setting)
            return f"{function}({operand}, {keys}, {len(setting)})"
        if operator == "bucket":
            self._need(functions.BUCKET)
            edges = np.append(setting, np.inf)
            return f"bucket({operand}, {self._array(edges)}, {len(edges)})"
        raise ValueError(f"The operation {operator!r} cannot be exported to C.")

    def _search(self, type_: Type, keys: Array) -> tuple[str, str]:
        """Return the function that finds a key's position, and the array of the keys."""
        if type_ == "text":
            self._need(functions.TEXT_POSITION)
            return "text_position", self._array(keys)
        self._need(functions.POSITION.format(name=type_, type=_TYPES[type_]))
        return f"{type_}_position", self._array(keys, _TYPES[type_])

    def _add_trees(self, scalar: Scalar, forest: Forest) -> None:
        name = _name_of(scalar)
        at_once = functions.TREES_AT_ONCE
        padding = (0, -len(forest.roots) % at_once)
        depths = np.pad(forest.depths, padding).reshape(-1, at_once).max(axis=1)
        fields = np.column_stack([forest.lefts, forest.inputs, forest.tests])
        nodes = ["{{{},{},{}}}".format(*node) for node in fields.tolist()]
        bits = np.pad(forest.goes_right, (0, -len(forest.goes_right) % 32))
        node_type = functions.NODE.format(
            name=name,
            input_bits=len(forest.n_buckets).bit_length(),
            test_bits=len(forest.goes_right).bit_length(),
        )
        self._need(node_type)
        function = functions.ADD_TREES.format(
            name=name,
            at_once=at_once,
            n_trees=len(forest.roots),
            n_logits=len(forest.base),
            n_in_fours=len(forest.base) // 4 * 4,  # at -O2, only such a loop is vectorised
            roots=self._array(np.pad(forest.roots, padding), "uint32_t"),
            depths=self._array(depths, "uint32_t"),
            nodes=self._table(f"{name}_node", nodes),
            goes_right=self._array(np.packbits(bits, bitorder="little").view("<u4"), "uint32_t"),
            leaves=self._array(forest.leaves, "uint32_t"),
            values=self._array(forest.values.ravel()),
        )
        self.ensembles.append(function)
        buckets = ", ".join(f"(uint8_t){_name_of(operand)}" for operand in scalar.operands)
        self.statements += [
            f"const uint8_t {name}_buckets[] = {{{buckets}}};",
            f"float {name}[] = {{{', '.join(literals(forest.base))}}};",
            f"add_{name}({name}_buckets, {name});",
        ]

    def _read_words(self, scalar: Scalar, text: Text) -> None:
        alphabet = dict(sorted(text.alphabet.items()))
        letters = self._search("integer", np.array([ord(letter) for letter in alphabet]))[1]
        self._need(functions.WORDS)
        sizes = (len(alphabet), len(text.hashes), len(text.weights), len(text.flags))
        members = [
            *map(number_literal, (text.style != "tags", text.style == "characters", *sizes)),
            letters,
            self._array(np.array([*alphabet.values(), GAP]), "int64_t"),
            self._array(text.hashes, "int64_t"),
            self._array(text.squares, "int32_t"),
            self._array(text.weights.ravel(), "int32_t"),
            self._array(np.array([*text.flags.values(), 0]), "int32_t"),  # never empty
        ]
        name = _name_of(scalar)
        self.statements += [
            f"static const text_model {name}_model = {{{', '.join(members)}}};",
            f"uint8_t {name}_seen[{len(text.hashes) // 8 + 1}] = {{0}};",
            f"double {name}[{text.width}] = {{0}};",
            f"read_words(&{name}_model, {_name_of(scalar.operands[0])}, {name}_seen, {name});",
        ]

    def _array(self, values: Array, type_: str | None = None) -> str:
        return self._table(type_ or item_type(values), literals(values))

    def _table(self, type_: str, items: Sequence[str]) -> str:
        """Add a constant array, and return its name."""
        name = f"table{len(self.tables)}"
        self.tables.append(f"static const {type_} {name}[] = {braced(items)};")
        return name

    def _need(self, function: str | None) -> None:
        if function is not None:
            self.functions[function] = None
