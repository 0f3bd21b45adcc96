"""Measuring what quantizing lost, and raising precisions where it lost too much."""
