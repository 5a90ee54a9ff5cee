"""Model builders, reference comparisons and other code that the test modules share."""
