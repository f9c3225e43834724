"""The tasks that a model can do, such as tables and forecasts. Each is a `protocol.Task`."""
