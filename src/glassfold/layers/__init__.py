"""The public layers. Each is built from primitives, whose rules also explain and bound it."""
