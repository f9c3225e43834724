"""The jobs that users bring. Each answers the same questions, those of `protocol.Task`."""
