"""The forecast task, which predicts the next values of a dated column."""
