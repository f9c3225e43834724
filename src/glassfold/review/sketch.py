"""A noisy sketch of a set of rows. It shows how many of a file's rows are in the set, not which.

Each row votes for 0 or 1 in one bucket, both chosen by its checksum. A bucket's bit is the majority
vote half of the time, and otherwise a coin's: randomised response (Warner, 1965). So a member
agrees with its bit three times in four, and any other row twice. Adding or removing a row changes
the chance of any sketch by a factor of 2 at most, which is differential privacy with ε = ln 2.
"""

import base64
import hashlib
from dataclasses import dataclass
from typing import TypeAlias, final

import numpy as np
from numpy.typing import NDArray

from glassfold.ndarrays import Bools, Ints

Checksums: TypeAlias = NDArray[np.uint64]

_BYTES_PER_ROW, _MOST_BYTES = 2, 2**22
_FALSE_ALARMS = 0.01


@final
@dataclass(frozen=True)
class Sketch:
    rows: int  # distinct ones
    bits: str  # in base 64

    @staticmethod
    def of(checksums: Checksums) -> "Sketch":
        """Build the sketch (a noisy, private summary of a set) of the rows with these checksums.

        The noise is seeded by all the rows together. That keeps training reproducible, and the seed
        secret from anyone who lacks one of the rows.
        """
        members = distinct(checksums).astype("<u8")
        size = min(_BYTES_PER_ROW * len(members), _MOST_BYTES)
        buckets, votes = _votes(members, 8 * size)
        tally = np.bincount(buckets, np.where(votes, 1, -1), 8 * size)
        noise = hashlib.shake_256(b"coins" + members.tobytes()).digest(2 * size)
        is_honest, coins = np.unpackbits(np.frombuffer(noise, np.uint8)).astype(bool).reshape(2, -1)
        bits = np.where(is_honest & (tally != 0), tally > 0, coins)
        return Sketch(len(members), pack_bits(bits))

    def agrees(self, checksums: Checksums) -> Bools:
        """Return, for each row, whether it passes the sketch's noisy test of membership in the set.

        A row passes if the bit hashed from it equals the bit in its bucket. About three in four of
        the set's rows pass, and half of any others.
        """
        bits = unpack_bits(self.bits)
        buckets, votes = _votes(checksums, len(bits))
        return bits[buckets] == votes

    def estimate_share(self, checksums: Checksums, by_chance: float, sampled: float = 1) -> float:
        """Estimate what share of the distinct rows in `checksums` are in the set that was sketched.

        Return 0 unless the estimate is significantly (at the 1% level) above `by_chance`, the share
        that may match by coincidence. The rows may be a sample, of which `sampled` is the fraction.
        """
        import scipy

        agreements = self.agrees(distinct(checksums))
        load = self.rows / len(unpack_bits(self.bits))
        # A member agrees by this much more than half. Other votes in its bucket may outweigh it.
        lead = (scipy.special.i0e(load) + scipy.special.i1e(load)) / 4
        count, expected = int(agreements.sum()), 0.5 + lead * by_chance
        if not count or scipy.special.bdtrc(count - 1, len(agreements), expected) >= _FALSE_ALARMS:
            return 0.0
        return float(
            min((agreements.mean() - 0.5) / lead, 1, sampled * self.rows / len(agreements))
        )


def distinct(checksums: Checksums) -> Checksums:
    """Return the distinct checksums, in order. `np.unique` takes many times as long."""
    ordered = np.sort(checksums)
    return np.append(ordered[:1], ordered[1:][ordered[1:] != ordered[:-1]])


def _votes(checksums: Checksums, buckets: int) -> tuple[Ints, Bools]:
    """Hash each row's checksum to a bucket of the sketch, and to the bit that it votes for."""
    rest, votes = np.divmod(checksums, np.uint64(2))
    return (rest % np.uint64(buckets)).astype(np.intp), votes == 1


def pack_bits(bits: Bools) -> str:
    return base64.b64encode(np.packbits(bits).tobytes()).decode()


def unpack_bits(text: str) -> Bools:
    """Return the bits that `pack_bits` stored, padded to a multiple of eight."""
    return np.unpackbits(np.frombuffer(base64.b64decode(text), np.uint8)).astype(bool)
