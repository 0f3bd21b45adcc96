"""The ops that compute each element by itself."""
