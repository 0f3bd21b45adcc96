"""Reading images between their cells, and choosing among boxes."""

from xops._sampling.grids import affine_grid, grid_sample
from xops._sampling.regions import roi_align
from xops._sampling.suppression import non_max_suppression

__all__ = ["affine_grid", "grid_sample", "non_max_suppression", "roi_align"]
