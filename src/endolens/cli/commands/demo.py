from pathlib import Path

from endolens.cli import options
from endolens.cli.batch_summary import print_batch_summary


def run_command(output: options.Output = Path("endolens-demo")) -> None:
    """Render a synthetic colonoscopy clip, run predict on it, and write a report."""
    from endolens.core.parallel import configure_process_threads
    from endolens.core.progress import track_progress
    from endolens.inference.predictor import load
    from endolens.workflows.demo import NOTICE, run_demo

    configure_process_threads()
    print(NOTICE, flush=True)
    print_batch_summary(run_demo(load(), output, track_progress))
