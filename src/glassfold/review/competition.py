"""Verifies a VNN-LIB property of a network. For a plain ONNX file, JAX is never imported."""

import functools
import itertools
import json
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeGuard, TypeVar, final

import numpy as np

from glassfold.errors import GlassfoldError, require_extra
from glassfold.files import PathLike, check_writable, is_onnx, read_unzipped
from glassfold.flat_graph.boxes import Box
from glassfold.flat_graph.graph import FlatGraph
from glassfold.formats import vnnlib
from glassfold.formats.onnx.reading_ahead import Helper, Named, take_helper
from glassfold.formats.vnnlib.declarations import ShapeMismatch, Tensor, Variables, Witness
from glassfold.formats.vnnlib.unsafe import Unsafe
from glassfold.ndarrays import Bools, Floats, Ints
from glassfold.review.certificates import status
from glassfold.review.listing_cells import find_cells, run_cells
from glassfold.review.proofs import Proofs
from glassfold.review.runtime_check import check_verdict, interval_bounds
from glassfold.verification.clock import Clock, progress_clock
from glassfold.verification.region import Region
from glassfold.verification.result import PROVED, REFUTED, UNKNOWN
from glassfold.verification.solver.deciding import decide
from glassfold.verification.specifications import Margins, Specification

if TYPE_CHECKING:
    from glassfold.core.term import Network
    from glassfold.review.certificates.properties import PropertyCertifier
    from glassfold.review.joint_runs import JointRuns

T = TypeVar("T")
_WORDS = {PROVED: "unsat", REFUTED: "sat", UNKNOWN: "unknown"}
_NOT_LINEAR = "the network is not piecewise linear"
_RELATED = "the property relates several networks, or compares inputs"
_EXACTLY, _BY_CELLS = ", in exact arithmetic", ", in a run of each of its cells"
_FOR_ORDERS = 0.5  # the share of the time that a proof by monotonicity may take
_FIRST_LOOK = 0.1  # the share of the time in which several claims are each tried briefly


class _FlatNet(NamedTuple):
    """A network as a function from its flattened inputs to its flattened outputs."""

    graph: FlatGraph
    run: Callable[[Floats], Floats]
    inputs: list[Tensor]
    outputs: list[Tensor]
    in_runtime: Callable[[Floats], Floats | None] = lambda _: None  # its file, in onnxruntime
    joint: "JointRuns | None" = None  # if it stands for several runs


def is_property(data: object) -> TypeGuard[PathLike]:
    is_path = isinstance(data, str | os.PathLike)
    return is_path and str(data).lower().endswith((".vnnlib", ".vnnlib.gz"))


def check_outputs(**outputs: PathLike | None) -> None:
    """Refuse two options that would write one file."""
    given = {name: Path(path).resolve() for name, path in outputs.items() if path is not None}
    for first, second in itertools.combinations(given, 2):
        if given[first] == given[second]:
            raise GlassfoldError(
                f"--{first} and --{second} name the same file. Give them a file each."
            )


def check_options(data: Any, on_rows: Iterable[object], results: PathLike | None) -> None:
    """Refuse options that do not suit `data`, which is either rows or a VNN-LIB property.

    `on_rows` has the values of the options that apply only to rows.
    """
    if is_property(data) and any(option is not None for option in on_rows):
        raise GlassfoldError(
            "A VNN-LIB file states its own region and property, but options for rows or claims "
            "were given too (such as --row, --vary, --radius or --within). Leave them out."
        )
    if results is not None and not is_property(data):
        raise GlassfoldError(
            "--results writes a VNN-COMP result file, which is only for a .vnnlib property. Leave "
            "it out, or give such a property as the data."
        )
    if results is not None:
        check_writable(results, [data])


def further_networks(data: Any, given: Any, load: Callable[[Any], "Network"]) -> Mapping[str, Any]:
    """Read the option `network`, as `prove_file` takes it. `load` opens what is no ONNX file."""
    if given is None or (isinstance(given, list | Mapping) and not given):
        return {}
    if not is_property(data):
        raise GlassfoldError(
            "--network gives a further network of a .vnnlib property. Leave it out, or give such a "
            "property as the data."
        )
    from glassfold.review.network_files import by_name

    return {
        name: each if isinstance(each, str | os.PathLike) and is_onnx(each) else load(each)
        for name, each in by_name(given).items()
    }


def prove_file(
    net: "Network | PathLike",
    path: PathLike,
    timeout: float,
    seed: int,
    started: float | None = None,
    certificate: PathLike | None = None,
    networks: Mapping[str, Any] | None = None,
) -> Proofs:
    """Verify the VNN-LIB property at `path` for a network or an ONNX file.

    The property describes the unsafe outputs, so the result "unsat" means that the network is
    proved safe. `networks` has its further networks by name, where "" stands for any name.
    """
    with progress_clock(timeout, started=started) as clock:
        certifier = None if certificate is None else _certifier(net, certificate, path)
        subject, prop = _read(net, path, certifier)
        subject = _with_others(subject, prop, net, networks or {}, clock.share(_FIRST_LOOK))
        verdict, values, share, how = _decide(subject, prop, clock, seed, certifier)
        is_late = verdict == UNKNOWN and clock.is_up
    x = None if values is None else values[: subject.graph.inputs]
    check_verdict(subject.graph, prop, subject.in_runtime, verdict == PROVED and how != _EXACTLY, x)
    if subject.joint and values is not None:
        x, y = np.split(values, [subject.graph.inputs])
        values = np.append(x := subject.joint.inputs_at(x), y[: prop.variables.counts[1]])
    claim = f"the unsafe case in {path} cannot occur{how}"
    region = ["the file's bounds on the inputs"]
    rows, details = [{"verdict": verdict}], {"result": _WORDS[verdict]}
    proofs = Proofs(
        verdict, claim, region, rows, None, details, proved_share=share, _is_late=is_late
    )
    if certifier and certificate is not None:
        proofs = replace(proofs, certificate=certifier.write(certificate, verdict, x))
    elif subject.joint:
        proofs = replace(proofs, certificate=status.without_certificate(_RELATED))
    elif not subject.graph.is_piecewise_linear:
        proofs = replace(proofs, certificate=status.without_certificate(_NOT_LINEAR))
    if values is None:
        return proofs
    y = values[subject.graph.inputs :]
    outputs, witness = {"counterexample_prediction": y.tolist()}, Witness(prop.variables, values)
    return replace(proofs, counterexample=x, _details=details | outputs, _witness=witness)


def _certifier(net: "Network | PathLike", out: PathLike, path: PathLike) -> "PropertyCertifier":
    if not isinstance(net, str | os.PathLike):
        raise status.refusal("a VNN-LIB property has one only for a network in an ONNX file")
    check_writable(out, [net, path])
    require_extra("onnx", "onnx")
    from glassfold.formats.onnx.importing.protobuf import read_model
    from glassfold.review.certificates.properties import PropertyCertifier

    read_model(net)  # a damaged file is named as such
    return PropertyCertifier(net)


def _read(
    net: "Network | PathLike", path: PathLike, certifier: "PropertyCertifier | None"
) -> tuple[_FlatNet, vnnlib.Property]:
    # The syntax is ASCII, so only the kind of UTF matters. To tell code pages apart as well would
    # take longer than most queries do.
    raw = read_unzipped(path)
    text = raw.decode(json.detect_encoding(raw), errors="replace")

    def with_property(subject: _FlatNet) -> tuple[_FlatNet, vnnlib.Property]:
        prop = vnnlib.parse(text, str(path), subject.graph.inputs, subject.graph.outputs)
        variables = prop.variables
        first = variables.networks[0].variables if variables.networks else variables
        first.check_fits(subject.inputs, subject.outputs)
        if certifier and prop.links:
            raise status.refusal(_RELATED)
        if certifier:
            certifier.take_property(raw, prop)
        return subject, prop

    return _fitted(net, with_property, certifier)


def _fitted(
    net: "Network | PathLike",
    fit: Callable[[_FlatNet], T],
    certifier: "PropertyCertifier | None" = None,
) -> T:
    """Read a network in the first way whose shapes `fit` accepts, and return what that gives."""
    if not isinstance(net, str | os.PathLike):
        return fit(_of_network(net))
    quick, imported = _of_onnx(net, certifier)
    try:
        return fit(quick or imported())
    except ShapeMismatch:
        if certifier or not quick or all(tensor.shape[:1] == (1,) for tensor in quick.inputs):
            raise
    return fit(imported())  # the first axis may be a batch of a fixed size


def _with_others(
    first: _FlatNet,
    prop: vnnlib.Property,
    net: "Network | PathLike",
    given: Mapping[str, Any],
    clock: Clock,
) -> _FlatNet:
    """Join a network with the others that a property relates it to, and with its own inputs."""
    if given and not prop.variables.networks:
        raise GlassfoldError("--network was given, but the property has only one network.")
    if prop.links is None:
        return first
    from glassfold.review import joint_runs, network_files  # which most properties need not load

    declared, nets = prop.variables.networks, [first]
    sources = network_files.match(declared, net, given) if declared else []
    for network, source in zip(declared[1:], sources[1:], strict=True):

        def fit(subject: _FlatNet, variables: Variables = network.variables) -> _FlatNet:
            variables.check_fits(subject.inputs, subject.outputs)
            return subject

        read = [n for n, s in zip(nets, sources, strict=False) if network_files.is_same(s, source)]
        try:
            nets.append(fit(read[0]) if read else _fitted(source, fit))
        except GlassfoldError as error:
            raise GlassfoldError(f"For the network {network.name}: {error}") from None
    joint = joint_runs.join([each.graph for each in nets], prop, clock)
    run: Any = functools.partial(joint.run_by, [each.run for each in nets])
    in_runtime = functools.partial(joint.run_by, [each.in_runtime for each in nets])
    return _FlatNet(joint.graph, run, [], [], in_runtime, joint)


def _of_onnx(
    path: PathLike, certifier: "PropertyCertifier | None" = None
) -> tuple[_FlatNet | None, Callable[[], _FlatNet]]:
    """Return an ONNX file converted directly for the verifier, or None if it is too complex.

    Also return a function that converts it by the full importer, which is slower.
    """
    require_extra("onnx", "onnx")
    if not certifier and (helper := take_helper(path)) and (lowered := helper.lowered()):
        return _with_helper(path, helper, *lowered)
    from glassfold.formats.onnx import from_onnx_as_it_fits, lowering, runtime
    from glassfold.formats.onnx.importing.protobuf import read_model

    model = read_model(path)
    as_term = functools.cache(lambda: _of_network(from_onnx_as_it_fits(path, exact_indices=True)))
    in_runtime = runtime.runner(model)

    def run(x: Floats) -> Floats:
        return as_term().run(x) if (y := in_runtime(x)) is None else y

    def subject(graph: FlatGraph, *shapes: list[tuple[int, ...]]) -> _FlatNet:
        inputs, outputs = (_tensors(graph, side) for side in runtime.with_names(model, *shapes))
        return _FlatNet(graph, run, inputs, outputs, in_runtime)

    def imported() -> _FlatNet:
        term = as_term()
        pairs = zip(term.outputs, model.graph.output, strict=True)
        outputs = [runtime.shape_with_batch(value, tensor.shape) for tensor, value in pairs]
        return subject(term.graph, [tensor.shape for tensor in term.inputs], outputs)

    if certifier:
        sides = certifier.net.input_tensors, certifier.net.output_tensors
        shapes = ([tensor.shape for tensor in side] for side in sides)
        return subject(certifier.graph, *shapes), imported
    quick = lowering.lower_model(model)
    # Loading a file in onnxruntime checks it against its opset, which takes as long to do here.
    if quick and in_runtime(np.zeros(quick.graph.inputs)) is None and lowering.is_undefined(model):
        quick = None
    return quick and subject(*quick), imported


def _with_helper(
    path: PathLike, helper: Helper, graph: FlatGraph, inputs: Named, outputs: Named
) -> tuple[_FlatNet, Callable[[], _FlatNet]]:
    """Like `_of_onnx`, for a file that another process has read. What that cannot do is done here.

    No verdict is given before `in_runtime` has been called, so that is where a file is refused if
    it breaks its opset.
    """
    here = functools.cache(lambda: _of_onnx(path))

    def own() -> _FlatNet:
        quick, imported = here()
        if quick is None:
            imported()  # which says what is wrong
            raise GlassfoldError(f"{path} uses something that its opset does not define.")
        return quick

    def run(x: Floats) -> Floats:
        return own().run(x) if (y := helper.run(x)) is None else y

    def in_runtime(x: Floats) -> Floats | None:
        return own().in_runtime(x) if (y := helper.run(x)) is None else y

    net = _FlatNet(graph, run, _tensors(graph, inputs), _tensors(graph, outputs), in_runtime)
    return net, lambda: here()[1]()


def _tensors(graph: FlatGraph, named: Named) -> list[Tensor]:
    return [Tensor("", graph.dtype.name, *each) for each in named]


def _of_network(net: "Network") -> _FlatNet:
    from glassfold.core.types import Array
    from glassfold.verification.verify import Verifier

    def shapes(type_: Any) -> list[tuple[int, ...]]:
        if isinstance(type_, tuple):
            return [shape for part in type_ for shape in shapes(part)]
        if not isinstance(type_, Array):
            raise GlassfoldError(
                "To verify a VNN-LIB property, the network's inputs and outputs must be arrays of "
                f"a fixed size, but the network given is {net!r}."
            )
        return [type_.shape]

    def run(x: Floats) -> Floats:
        import jax

        types, structure = jax.tree.flatten(net.dom, lambda type_: isinstance(type_, Array))
        parts = np.split(x, np.cumsum([type_.size for type_ in types])[:-1])
        given = (part.reshape(type_.shape) for part, type_ in zip(parts, types, strict=True))
        ys = jax.tree.leaves(net(jax.tree.unflatten(structure, given)))
        return np.concatenate([np.ravel(y) for y in ys])

    sides, graph = (shapes(net.dom), shapes(net.cod)), Verifier(net)._graph()
    inputs, outputs = ([Tensor("", graph.dtype.name, shape) for shape in side] for side in sides)
    return _FlatNet(graph, run, inputs, outputs)


def _decide(
    subject: _FlatNet,
    prop: vnnlib.Property,
    clock: Clock,
    seed: int,
    certifier: "PropertyCertifier | None",
) -> tuple[str, Floats | None, float, str]:
    """Decide a property by the method that suits it. Return what `_decide_property` does, and the
    words that narrow the claim, if a proof does not cover every way of rounding."""
    if cells := find_cells(subject.graph, prop.boxes):
        verdict, values, share = run_cells(subject.graph, cells, subject.in_runtime, clock, seed)
        return verdict, values, share, _BY_CELLS * (verdict == PROVED)
    if joint := subject.joint:
        if joint.is_one_network_shifted:
            from glassfold.review.ordered_runs import OrderProof  # slow to import

            if (order := OrderProof(joint, prop, clock.share(_FOR_ORDERS), seed)).holds():
                return PROVED, None, 1.0, _EXACTLY * order.ignores_rounding
        prop = replace(prop, boxes=[*map(joint.on_differences, prop.boxes)])
    return *_decide_property(subject, prop, clock, seed, certifier), ""


def _decide_property(
    subject: _FlatNet,
    prop: vnnlib.Property,
    clock: Clock,
    seed: int,
    certifier: "PropertyCertifier | None" = None,
) -> tuple[str, Floats | None, float]:
    """Verify a VNN-LIB property, and return the verdict, any counterexample and the share proved.

    The counterexample is a vector of inputs and then outputs. The share proved is the fraction of
    the property's input region that is proved safe.
    """
    alike: dict[object, list[Unsafe]] = {}  # boxes that differ only in constants are one problem
    for unsafe in prop:
        form = unsafe.coefficients.shape, unsafe.coefficients.tobytes(), _is_strict(unsafe)
        alike.setdefault(form, []).append(unsafe)
    graph, groups = subject.graph, list(alike.values())
    shares, unproved = np.zeros(len(groups)), set(range(len(groups)))

    def overall() -> float:
        return float(np.average(shares, weights=[len(group) for group in groups]))

    def report(i: int, share: float) -> None:
        shares[i] = max(shares[i], share)
        clock.report(overall)

    # A hard proof must not keep the search from an easy counterexample of another claim.
    limits = [clock.left * _FIRST_LOOK / len(groups)] * (len(groups) > 1) + [np.inf]
    for limit in limits:
        for i in sorted(unproved):
            if (left := min(limit, clock.left)) <= 0:
                break
            boxes, turn = _union(groups[i], graph), Clock(left, functools.partial(report, i))
            claim = _specification(groups[i], graph, boxes)
            recorder = certifier.recorder(groups[i]) if certifier else None
            result = decide(graph, boxes, claim, subject.run, turn, seed, recorder)
            report(i, float(result.shares.mean()))
            if result.verdict == PROVED:
                unproved.remove(i)
                if certifier and recorder:
                    certifier.add_proof(groups[i], boxes, claim.is_strict, recorder)
            for row, (x,) in result.counterexamples.items():
                if (y := subject.in_runtime(x)) is None:
                    y = graph.evaluate(x.astype(graph.dtype)[None])[0]
                if groups[i][row].holds_at(y) or groups[i][row].holds_at(y := subject.run(x)):
                    return REFUTED, np.concatenate([x, y], dtype=float), overall()
    return UNKNOWN if unproved else PROVED, None, overall()


def _union(group: list[Unsafe], graph: FlatGraph) -> Region:
    outer, exact = np.stack([(box.outer, box.witnesses) for box in group], axis=2)
    return replace(Region.of_entries(Box(*outer), Box(*exact), graph.dtype), is_union=True)


@final
@dataclass(frozen=True, eq=False, kw_only=True)
class _NeverUnsafe(Specification):
    """The claim that the unsafe outputs of each of some boxes of a VNN-LIB property never occur.

    The boxes share their coefficients, and each has its own constants. Those are rounded, so a
    counterexample is checked against the exact conditions in the property's file.
    """

    boxes: list[Unsafe]
    by_row: Floats  # rows × clauses × margins

    def _of_row(self, row: int) -> Specification:
        at = slice(row, row + 1)
        return replace(
            self, constants=self.by_row[row], boxes=self.boxes[at], by_row=self.by_row[at]
        )

    def margins_of(self, rows: Ints, clauses: Ints) -> Margins:
        return Margins(self.coefficients[clauses], self.by_row[rows, clauses])

    def clause_values(self, ys: Floats, rows: Ints) -> Floats:
        return (np.vecdot(self.coefficients, ys[:, None, None]) + self.by_row[rows]).max(-1)

    def _violates(self, ys: Floats, row: int) -> Bools:
        return np.array([*map(self.boxes[row].holds_at, ys)])


def _is_strict(unsafe: Unsafe) -> bool:
    """Tell whether a margin must pass 0, and not only reach it."""
    return unsafe.is_rounded or not all(c.is_strict for case in unsafe.cases for c in case)


def _specification(group: list[Unsafe], graph: FlatGraph, boxes: Region) -> Specification:
    """Return the verifier's form of the claim that no input in `boxes` gives an unsafe output."""
    constants = np.array([unsafe.constants for unsafe in group])
    for row, unsafe in enumerate(group):
        if graph.has_exact_ends and _is_strict(unsafe) and not unsafe.is_rounded:
            # A margin that passes the next constant reaches its own, as a strict condition asks.
            for case, ends in zip(unsafe.cases, constants[row], strict=True):
                for i in (i for i, condition in enumerate(case) if condition.is_strict):
                    ends[i] = np.nextafter(ends[i], np.inf)
    if rounded := [row for row, unsafe in enumerate(group) if unsafe.is_rounded]:
        # Then the margins must be wider than the rounding.
        sizes = interval_bounds(graph, boxes.outer[rounded]).magnitude
        for row, size in zip(rounded, sizes, strict=True):
            constants[row] = np.nextafter(constants[row] - group[row].allowances(size), -np.inf)
    first, needed = group[0], np.zeros(constants.shape[1])
    return _NeverUnsafe(
        first.coefficients, constants[0], needed, _is_strict(first), boxes=group, by_row=constants
    )
