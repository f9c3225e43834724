"""Forecasting networks: those that give the whole horizon, and those that go step by step."""
