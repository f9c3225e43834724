"""Statistical checks of a model and its data. Each gives plain data, and findings in words."""
