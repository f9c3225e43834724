"""The first version of CityHash64 (Pike and Alakuijala, 2011), by which CatBoost knows a word."""

_K0, _K1, _K2, _K3 = 0xC3A5C85C97CB3127, 0xB492B66FBE98F273, 0x9AE16A3B2F90404F, 0xC949D7C7509E6557
_MULTIPLIER, _WORD = 0x9DDFEA08EB382D69, 2**64


def _turned(x: int, bits: int) -> int:
    x %= _WORD
    return (x >> bits | x << 64 - bits) % _WORD


def _mixed(x: int) -> int:
    return x % _WORD ^ x % _WORD >> 47


def _of_pair(u: int, v: int) -> int:
    return _mixed((v ^ _mixed((u ^ v) * _MULTIPLIER)) * _MULTIPLIER) * _MULTIPLIER % _WORD


def city_hash(text: bytes) -> int:
    """Return the hash of these bytes, as an unsigned number of 64 bits."""
    size = len(text)

    def at(start: int, count: int = 8) -> int:
        return int.from_bytes(text[start % size : start % size + count], "little")

    def of_half(a: int, z: int, start: int) -> tuple[int, int]:
        middle = a + at(start)
        last = middle + at(start + 8)
        return last + z, _turned(a + z, 52) + _turned(last, 31) + _turned(a, 37) + _turned(
            middle, 7
        )

    def of_block(start: int, a: int, b: int) -> tuple[int, int]:
        first, z = a + at(start), at(start + 24)
        last = first + at(start + 8) + at(start + 16)
        return last + z, _turned(b + first + z, 21) + _turned(last, 44) + first

    if size == 0:
        return _K2
    if size < 4:
        y, z = text[0] + (text[size // 2] << 8), size + (text[-1] << 2)
        return _mixed(y * _K2 ^ z * _K3) * _K2 % _WORD
    if size <= 8:
        return _of_pair(size + (at(0, 4) << 3), at(-4, 4))
    if size <= 16:
        return _of_pair(at(0), _turned(at(-8) + size, size)) ^ at(-8)
    if size <= 32:
        a, b, c = at(0) * _K1, at(8), at(-8) * _K2
        first = _turned(a - b, 43) + _turned(c, 30) + at(-16) * _K0
        return _of_pair(first, a + _turned(b ^ _K3, 20) - c + size)
    if size <= 64:
        v = of_half(at(0) + (size + at(-16)) * _K0, at(24), 8)
        w = of_half(at(16) + at(-32), at(-8), -24)
        return _mixed(_mixed((v[0] + w[1]) * _K2 + (w[0] + v[1]) * _K0) * _K0 + v[1]) * _K2 % _WORD
    y = at(-16) ^ _K1
    v, w = of_block(-64, size, y), of_block(-32, size * _K1, _K0)
    z = (at(-56) ^ _K0) + _mixed(v[1]) * _K1
    x, y = _turned(z + at(0), 39) * _K1, _turned(y, 33) * _K1
    for start in range(0, size - 64, 64):
        x = _turned(x + y + v[0] + at(start + 16), 37) * _K1 ^ w[1]
        y = _turned(y + v[1] + at(start + 48), 42) * _K1 ^ v[0]
        z = _turned(z ^ w[0], 33)
        v, w = of_block(start, v[1] * _K1 % _WORD, x + w[0]), of_block(start + 32, z + w[1], y)
        x, z = z, x
    return _of_pair(_of_pair(v[0], w[0]) + _mixed(y) * _K1 + z, _of_pair(v[1], w[1]) + x)
