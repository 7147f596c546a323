"""`endolens benchmark`: speed and memory on this machine, as ratios within one run."""

from endolens.core.exports import create_lazy_getattr

__all__ = ["run_benchmark"]
__getattr__ = create_lazy_getattr(__name__, {"run_benchmark": "run"})  # keeps PyAV out of the measured processes
