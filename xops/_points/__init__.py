"""Lengths of vectors, distances between points, and nearest neighbours."""
