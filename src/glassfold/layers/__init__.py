"""The layers that users name. Each is a composition of core nodes, so it needs no rules."""
