"""The decision trees of the table task, which scikit-learn grows."""
