"""Data-parallel training on several devices or processes.

Every device holds the whole model and all the data, and takes a share of each batch. The step is
written for the whole batch, and JAX splits it. So batch statistics span the devices, and several
devices compute what one does.
"""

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
    """The devices among which each batch is divided."""

    mesh: Mesh

    @staticmethod
    def of(wanted: Any) -> "Devices":
        """Choose the training devices: all for None, the first n for a number, or those listed."""
        available = jax.devices()
        if isinstance(wanted, list | tuple):
            if not wanted or not set(wanted) <= set(available):
                raise GlassfoldError(
                    "devices must be a number, or a list of one or more of jax.devices(), not "
                    f"{wanted!r}."
                )
            available = list(dict.fromkeys(wanted))
        elif wanted is not None:
            if whole_number("devices", wanted) > len(available):
                raise GlassfoldError(
                    f"{wanted} devices were asked for, but JAX has "
                    f"{counted(len(available), 'device')}. Ask for fewer devices."
                )
            available = available[:wanted]
        devices = Devices(Mesh(np.array(available), (_ROWS,)))
        if not devices.mesh.local_devices:
            raise GlassfoldError(
                "None of these devices belongs to this process. Include one of "
                "jax.local_devices() in devices=."
            )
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

    def replicate(self, values: Value) -> Value:
        """Copy values that every process holds onto each device."""
        whole = NamedSharding(self.mesh, PartitionSpec())
        if not self.span_processes:
            return jax.device_put(values, whole)
        return jax.tree.map(
            lambda a: jax.make_array_from_process_local_data(whole, np.asarray(a), np.shape(a)),
            values,
        )

    def shard_rows(self, rows: Value) -> Value:
        """Have the compiler divide these rows among the devices."""
        return self._constrain(rows, PartitionSpec(_ROWS))

    def keep_replicated(self, values: Value) -> Value:
        """Have the compiler keep a whole copy of these values on each device."""
        return self._constrain(values, PartitionSpec())

    def _constrain(self, values: Value, spec: PartitionSpec) -> Value:
        if self.count == 1:
            return values
        return jax.lax.with_sharding_constraint(values, NamedSharding(self.mesh, spec))

    def check_agreement(self, *values: object) -> None:
        """Raise an error unless every process of the training run passes the same `values`.

        Each process trains on its own copy of them, so a difference would otherwise go unnoticed.
        """
        if self.span_processes:
            checksum = np.frombuffer(bytes.fromhex(digest(values)), np.uint8)[None]
            if np.any(self._all_gather(checksum) != checksum):
                raise GlassfoldError(
                    "The processes differ in their data, weights, options or checkpoints. Each "
                    "must be given the whole data, and run the same command."
                )

    def any(self, holds: bool) -> bool:
        """Return whether a condition holds in any process. Every process must call this."""
        return (
            bool(self._all_gather(np.array([[holds]], np.uint8)).any())
            if self.span_processes
            else holds
        )

    def _all_gather(self, row: np.ndarray) -> np.ndarray:
        """Gather one row from each device into a matrix."""
        shared = NamedSharding(self.mesh, PartitionSpec(_ROWS))
        each = jax.make_array_from_callback((self.count, row.size), shared, lambda _: row)
        return np.asarray(_gathered(self, each))

    @staticmethod
    def for_member(member: int) -> "Devices":
        """Choose the device for one member of an ensemble.

        Members are independent, so within one process each is best given a device to itself.
        """
        devices = jax.devices()
        return Devices.of(None if jax.process_count() > 1 else [devices[member % len(devices)]])

    @contextlib.contextmanager
    def catching_lost_processes(self) -> Iterator[None]:
        """Report the loss of another process as a GlassfoldError."""
        try:
            yield
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if not self.span_processes or "gloo" not in str(error).lower():
                raise
            raise GlassfoldError(
                "Training stopped, because another process has died or cannot be reached."
            ) from error


_gathered = jax.jit(Devices.keep_replicated, static_argnums=0)


def digest(values: object) -> str:
    """Return the SHA-256 digest of the arrays in a pytree, with their types and shapes."""
    sha256 = hashlib.sha256()
    for leaf in map(np.asarray, jax.tree.leaves(values)):
        sha256.update(f"{leaf.dtype}{leaf.shape}".encode())
        sha256.update(np.ascontiguousarray(leaf).reshape(-1).view(np.uint8).data)
    return sha256.hexdigest()


def join(coordinator: str, processes: int, process: int, seconds: int = 120) -> None:
    """Join a training run of several processes. Process 0 listens only at `coordinator`."""
    host, _, port = coordinator.rpartition(":")
    if not host or not port.isdigit() or not 0 < int(port) < 2**16:
        raise GlassfoldError(f"Give the coordinator as HOST:PORT, not {coordinator!r}.")
    if whole_number("The process", process, least=0) >= whole_number("The processes", processes):
        raise GlassfoldError(
            f"The {processes} processes count from 0 to {processes - 1}, so --process cannot be "
            f"{process}."
        )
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
