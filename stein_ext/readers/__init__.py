"""Reading samples and their scores from NumPy files, delimited text and CmdStan's diagnostic files.

docs/command-line.md describes the formats. A file that cannot be read raises `ValueError` or `OSError`.
"""

from stein_ext.readers.arrays import read_array
from stein_ext.readers.files import read_draws
from stein_ext.readers.stan import read_stan
from stein_ext.readers.text import read_text

__all__ = ["read_array", "read_draws", "read_stan", "read_text"]
