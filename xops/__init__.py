"""The array ops that JAX lacks, gets wrong or runs slowly."""

from xops import extend as extend
from xops._arithmetic import *  # noqa: F403
from xops._binning import *  # noqa: F403
from xops._indexing import *  # noqa: F403
from xops._mapping import *  # noqa: F403
from xops._windows import *  # noqa: F403
