"""The command line's logging configuration. Library modules only call `logging.getLogger(__name__)`."""

import logging
import sys
import warnings


class _StderrHandler(logging.StreamHandler):
    def emit(self, record: logging.LogRecord) -> None:
        self.stream = sys.stderr  # Rich replaces sys.stderr while it shows a progress bar
        super().emit(record)


_HANDLER = _StderrHandler()


def configure_logging() -> None:
    """Write the `endolens` loggers' messages, from level INFO, to standard error with no prefix. Idempotent."""
    logger = logging.getLogger("endolens")
    logger.setLevel(logging.INFO)
    logger.addHandler(_HANDLER)
    warnings.filterwarnings("ignore", module=r"PIL\.")  # a damaged or oversized image is reported once, as a FileError
    for name in ("PIL", "tifffile"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
