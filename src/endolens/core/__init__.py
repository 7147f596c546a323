"""Shared infrastructure: errors, array types, atomic writes, output directories, threads, progress and validation.

Every command imports this package, so it exports only the errors. Import all else from its module.
"""

from endolens.core.errors import EndolensError, FileError, UsageError

__all__ = ["EndolensError", "FileError", "UsageError"]
