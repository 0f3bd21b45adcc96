"""The ops that sum products with weights, and rescale the sums."""
