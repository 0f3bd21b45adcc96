"""The binning ops."""

from xops._binning.counts import discretize, histogram
from xops._binning.quantiles import quantile_bins
from xops._binning.search import digitize, searchsorted

__all__ = ["digitize", "discretize", "histogram", "quantile_bins", "searchsorted"]
