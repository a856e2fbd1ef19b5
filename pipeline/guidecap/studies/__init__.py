"""Series of DVC experiments: the rows of a study, and the folds of a cross-validation."""
