"""Reads the variables that a VNN-LIB property declares, and writes counterexamples for them."""

import functools
import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, final
from urllib.parse import unquote

import numpy as np

from glassfold.errors import GlassfoldError, counted
from glassfold.formats.vnnlib.expressions import Expression, excerpt
from glassfold.limits import PROPERTY_TERMS, check_limit
from glassfold.ndarrays import Floats

_CONSTANT = re.compile(r"[XY]_(0|[1-9]\d{0,8})", re.ASCII)
_NAME = re.compile(r"[A-Za-z]\w*", re.ASCII)
_TYPE = re.compile(r"(\w+)\[((?:\d{1,9},){0,63}\d{1,9})?\]", re.ASCII)
_FLOATS: dict[str, type[np.floating]] = {"float32": np.float32, "float64": np.float64}
_VERSION = re.compile(r"<?[12]\.\d+>?", re.ASCII)


@final
class ShapeMismatch(GlassfoldError):
    """Raised when a property's inputs or outputs do not match the network's."""


class Tensor(NamedTuple):
    name: str
    element: str
    shape: tuple[int, ...]
    onnx_name: str | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class DeclaredNetwork(NamedTuple):
    name: str
    equal_to: str | None  # the earlier network that it is another run of
    variables: "Variables"


@final
@dataclass(frozen=True)
class Variables:
    version: int
    inputs: list[Tensor]
    outputs: list[Tensor]
    networks: Sequence[DeclaredNetwork] = ()  # if there are several, whose tensors are then joined

    @property
    def counts(self) -> tuple[int, int]:
        """How many entries the inputs have, and the outputs."""
        return sum(t.size for t in self.inputs), sum(t.size for t in self.outputs)

    def names(self) -> list[str]:
        """List the name of every entry: those of the inputs, and then those of the outputs."""
        tensors, names = self.inputs + self.outputs, list[str]()
        if self.version == 1:
            return [f"{tensor.name}_{i}" for tensor in tensors for i in range(tensor.size)]
        for name, _, shape, _ in tensors:
            places = itertools.product(*(map(str, range(size)) for size in shape))
            names += (f"{name}[{','.join(place)}]" if place else name for place in places)
        return names

    def numbered(self) -> dict[str, int]:
        return {name: i for i, name in enumerate(self.names())}

    def float_types(self) -> list[type[np.floating] | None]:
        """List the declared type of each entry, with None for a real number."""
        tensors = self.inputs + self.outputs
        return [_FLOATS.get(t.element.lower()) for t in tensors for _ in range(t.size)]

    def check_fits(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        """Refuse a property whose declared types, shapes or names differ from the network's."""
        for noun, declared, real in [
            ("input", self.inputs, inputs),
            ("output", self.outputs, outputs),
        ]:
            for tensor in declared:
                if tensor.element.lower() not in ("real", real[0].element):
                    raise GlassfoldError(
                        f"The property declares {tensor.name} as {tensor.element}, but the "
                        f"network computes in {real[0].element}."
                    )
            sizes = [[tensor.size for tensor in tensors] for tensors in (declared, real)]
            if self.version == 1:
                continue
            if sizes[0] != sizes[1]:
                raise ShapeMismatch(
                    f"The property's {noun}s have the sizes {sizes[0]}, but the network's have "
                    f"{sizes[1]}. They are matched by their order."
                )
            for i, tensor in enumerate(declared):
                if _without_batch(tensor.shape) != _without_batch(real[i].shape):
                    raise ShapeMismatch(
                        f"The property declares {tensor.name} with the shape {[*tensor.shape]}, "
                        f"but the network's {noun} has the shape {[*real[i].shape]}."
                    )
                is_checked = len(real) > 1 or real[i].onnx_name is not None
                if is_checked and tensor.onnx_name not in (None, real[i].onnx_name):
                    raise GlassfoldError(
                        f"The property ties {tensor.name} to the ONNX name {tensor.onnx_name!r}, "
                        f"which is not known to be {noun} {i + 1} of the network. Declare the "
                        f"{noun}s in the network's order, without such names."
                    )


def _without_batch(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Drop a shape's leading axes of size 1, which may be only a batch axis."""
    return tuple(itertools.dropwhile(lambda size: size == 1, shape))


class Witness(NamedTuple):
    """A counterexample to a VNN-LIB property: its inputs and then its outputs, in float64."""

    variables: Variables
    values: Floats

    def arrays(self) -> dict[str, Floats]:
        tensors = self.variables.inputs + self.variables.outputs
        parts = np.split(self.values, np.cumsum([tensor.size for tensor in tensors])[:-1])
        return {t.name: part.reshape(t.shape) for t, part in zip(tensors, parts, strict=True)}

    def text(self) -> str:
        """Write the values in the competition's syntax, so each reads back as the same float64."""
        spelt = functools.partial(np.format_float_positional, trim="0")
        if self.variables.version == 1:
            pairs = zip(self.variables.names(), map(spelt, self.values), strict=True)
            return "(" + "\n ".join(f"({name} {number})" for name, number in pairs) + ")\n"
        lines, arrays = [], self.arrays()
        each = [network.variables for network in self.variables.networks] or [self.variables]
        for tensor in (tensor for own in each for tensor in own.inputs + own.outputs):
            lines.append(f"{tensor.name} {tensor.element} [{','.join(map(str, tensor.shape))}]")
            lines += map(spelt, arrays[tensor.name].flat)
        return "\n".join(lines) + "\n"


def read_declarations(
    commands: list[Expression], inputs: int, outputs: int
) -> tuple[Variables, list[Expression]]:
    """Return the declared variables, and the formulas that are asserted of them. The numbers
    of `inputs` and `outputs` are those of the first network."""
    if not commands:
        raise GlassfoldError("the property is empty.")
    constants: set[str] = set()
    networks: list[DeclaredNetwork] = []
    formulas: list[Expression] = []
    for command in commands:
        match command:
            case ["assert", formula]:
                formulas.append(formula)
            case ["declare-const", str(name), "Real"] if _CONSTANT.fullmatch(name):
                constants.add(name)
            case ["declare-network", str(name), *parts]:
                networks.append(_of_network(name, parts, networks))
            case ["vnnlib-version", str(version)]:
                if not _VERSION.fullmatch(version):
                    raise GlassfoldError(
                        f"the property's version is {excerpt(version)}, but must be 1 or 2."
                    )
            case ["check-sat" | "get-model" | "exit" | "set-logic" | "set-info", *_]:
                pass
            case _:
                raise GlassfoldError(
                    f"{excerpt(command)} is not an assertion and declares no X_n, Y_n or network."
                )
    if networks and constants:
        raise GlassfoldError(
            "the property mixes declare-const, of version 1, with declare-network, of version 2. "
            "Use only one of them."
        )
    if networks:
        return _of_networks(networks, inputs, outputs), formulas
    x, y = _flat(constants, "X", "input", inputs), _flat(constants, "Y", "output", outputs)
    return Variables(1, [x], [y]), formulas


def _flat(constants: set[str], letter: str, noun: str, size: int) -> Tensor:
    indices = sorted(int(name[2:]) for name in constants if name[0] == letter)
    if indices != list(range(size)):
        raise ShapeMismatch(
            f"the property declares {counted(len(indices), noun)}, but the network has {letter}_0 "
            f"to {letter}_{size - 1}."
        )
    return Tensor(letter, "Real", (size,))


def _of_network(
    name: str, parts: list[Expression], earlier: list[DeclaredNetwork]
) -> DeclaredNetwork:
    by_side: dict[str, list[Tensor]] = {"input": [], "output": []}
    names, equal_to = [network.name for network in earlier], None
    if name in names:
        raise GlassfoldError(f"two networks are named {excerpt(name)}.")
    for part in parts:
        match part:
            case ["equal-to" | "isomorphic-to" as word, str(other)]:
                if other not in names:
                    raise GlassfoldError(f"{excerpt(part)} must name a network declared before it.")
                # The files themselves show whether two networks have one shape.
                equal_to = other if word == "equal-to" else equal_to
            case ["declare-input" | "declare-output" as word, *_]:
                by_side[word.removeprefix("declare-")].append(_tensor(part))
            case ["declare-hidden", *_]:
                raise GlassfoldError(
                    "the property declares a hidden node, but only inputs and outputs can be "
                    "constrained. Make that node an output of the network."
                )
            case _:
                raise GlassfoldError(
                    f"{excerpt(part)} does not declare an input or an output, as each entry of "
                    "declare-network must."
                )
    for noun in (noun for noun, tensors in by_side.items() if not tensors):
        raise GlassfoldError(f"the network {excerpt(name)} declares no {noun}.")
    return DeclaredNetwork(name, equal_to, Variables(2, by_side["input"], by_side["output"]))


def _of_networks(networks: list[DeclaredNetwork], inputs: int, outputs: int) -> Variables:
    each = [network.variables for network in networks]
    xs, ys = [t for own in each for t in own.inputs], [t for own in each for t in own.outputs]
    if len({tensor.name for tensor in xs + ys}) < len(xs + ys):
        raise GlassfoldError("two of the property's variables have the same name.")
    sides = zip(("input", "output"), each[0].counts, (inputs, outputs), strict=True)
    for noun, total, size in sides:
        if total != size:
            raise ShapeMismatch(
                f"the property declares {counted(total, 'entry')} of {noun}, but the network has "
                f"{size:,}."
            )
    if len(each) == 1:
        return each[0]
    check_limit("the property", sum(t.size for t in xs + ys), PROPERTY_TERMS, "variables")
    return Variables(2, xs, ys, networks)


def _tensor(declaration: Expression) -> Tensor:
    match declaration:
        case [_, str(name), str(type_), *rest] if _NAME.fullmatch(name):
            typed, label = _TYPE.fullmatch(type_), " ".join(map(str, rest))
            if typed and re.fullmatch(r'("\S*")?', label):
                if typed[1].lower() not in ("real", *_FLOATS):
                    raise GlassfoldError(
                        f"the type of {name} is {typed[1]}, but must be real, float32 or float64."
                    )
                shape = tuple(map(int, typed[2].split(","))) if typed[2] else ()
                if 0 in shape:
                    raise GlassfoldError(
                        f"{name} has no entries, since its shape has an axis of size 0."
                    )
                return Tensor(name, typed[1], shape, unquote(label[1:-1]) or None)
    raise GlassfoldError(
        f"{excerpt(declaration)} must give a name, a type and a shape, as in `X real [1, 5]`."
    )
