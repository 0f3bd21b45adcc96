"""The binning ops."""
