"""Data parallelism. Every device holds the whole model and all the data, and takes a share of each
batch. The step is written for the whole batch, and JAX splits it: so batch statistics span the
devices, and several devices compute what one does."""

import contextlib
import hashlib
import threading
from collections.abc import Iterator
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any, final

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from glassfold.core.values import Value
from glassfold.errors import GlassfoldError, counted, whole_number

_ROWS = "rows"


@final
@dataclass(frozen=True)
class Devices:
    mesh: Mesh

    @staticmethod
    def of(wanted: Any) -> "Devices":
        """All that JAX has, or the first few, or a list of them."""
        found = jax.devices()
        if isinstance(wanted, list | tuple):
            if not wanted or not set(wanted) <= set(found):
                raise GlassfoldError("devices is a number, or a list taken from jax.devices().")
            found = list(dict.fromkeys(wanted))
        elif wanted is not None:
            if whole_number("devices", wanted) > len(found):
                raise GlassfoldError(f"JAX has {counted(len(found), 'device')}, not {wanted}.")
            found = found[:wanted]
        devices = Devices(Mesh(np.array(found), (_ROWS,)))
        if not devices.mesh.local_devices:
            raise GlassfoldError("None of these devices belongs to this process.")
        return devices

    @property
    def count(self) -> int:
        return self.mesh.size

    @property
    def span_processes(self) -> bool:
        return len(self.mesh.local_devices) < self.count

    @property
    def may_write(self) -> bool:
        return self.mesh.devices[0] in self.mesh.local_devices

    def everywhere(self, values: Value) -> Value:
        """A copy on each device, of values that each process has."""
        whole = NamedSharding(self.mesh, PartitionSpec())
        if not self.span_processes:
            return jax.device_put(values, whole)
        return jax.tree.map(
            lambda a: jax.make_array_from_process_local_data(whole, np.asarray(a), np.shape(a)),
            values,
        )

    def shared_out(self, rows: Value) -> Value:
        return self._constrained(rows, PartitionSpec(_ROWS))

    def kept_whole(self, values: Value) -> Value:
        return self._constrained(values, PartitionSpec())

    def _constrained(self, values: Value, spec: PartitionSpec) -> Value:
        if self.count == 1:
            return values
        return jax.lax.with_sharding_constraint(values, NamedSharding(self.mesh, spec))

    def check_agreement(self, *values: object) -> None:
        """Each process computes a share from its own copy, so unlike copies would go unnoticed."""
        if self.span_processes:
            own = np.frombuffer(bytes.fromhex(digest(values)), np.uint8)[None]
            if np.any(self._of_each(own) != own):
                raise GlassfoldError(
                    "The processes differ in their data, weights, options or checkpoints. Each "
                    "must be given the whole data, and run the same command."
                )

    def any(self, holds: bool) -> bool:
        """Whether it holds in any process. They must all ask."""
        return (
            bool(self._of_each(np.array([[holds]], np.uint8)).any())
            if self.span_processes
            else holds
        )

    def _of_each(self, row: np.ndarray) -> np.ndarray:
        shared = NamedSharding(self.mesh, PartitionSpec(_ROWS))
        each = jax.make_array_from_callback((self.count, row.size), shared, lambda _: row)
        return np.asarray(_gathered(self, each))

    @staticmethod
    def for_member(member: int) -> "Devices":
        """Members are independent, so within one process each is best given a device to itself."""
        own = jax.devices()
        return Devices.of(None if jax.process_count() > 1 else [own[member % len(own)]])

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        try:
            yield
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if not self.span_processes or "gloo" not in str(error).lower():
                raise
            raise GlassfoldError(
                "Training stopped, because another process has died or cannot be reached."
            ) from error


_gathered = jax.jit(Devices.kept_whole, static_argnums=0)


def digest(values: object) -> str:
    found = hashlib.sha256()
    for leaf in map(np.asarray, jax.tree.leaves(values)):
        found.update(f"{leaf.dtype}{leaf.shape}".encode())
        found.update(np.ascontiguousarray(leaf).reshape(-1).view(np.uint8).data)
    return found.hexdigest()


def join(coordinator: str, processes: int, process: int, seconds: int = 120) -> None:
    """Become one of several processes. The first listens at that address, and at no other."""
    host, _, port = coordinator.rpartition(":")
    if not host or not port.isdigit() or not 0 < int(port) < 2**16:
        raise GlassfoldError(f"Give the coordinator as HOST:PORT, not {coordinator!r}.")
    if whole_number("The process", process, least=0) >= whole_number("The processes", processes):
        raise GlassfoldError(f"The {processes} processes count from 0 to {processes - 1}.")
    whole_number("The wait", seconds)
    joined: Future[None] = Future()

    def initialise() -> None:
        try:
            jax.distributed.initialize(
                coordinator,
                processes,
                process,
                coordinator_bind_address=coordinator,
                cluster_detection_method="deactivate",
                initialization_timeout=10 * seconds,  # at its own limit, JAX aborts the process
                heartbeat_timeout_seconds=60,
            )
            joined.set_result(None)
        except Exception as error:
            joined.set_exception(error)

    threading.Thread(target=initialise, daemon=True).start()
    if not wait([joined], seconds).done:
        raise GlassfoldError(
            f"After {seconds} seconds, not all {processes} processes had met at {coordinator}. "
            f"Start each, with --process from 0 to {processes - 1}, and see that they can reach it."
        )
    joined.result()
