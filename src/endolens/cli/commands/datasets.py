from pathlib import Path
from typing import Annotated

import typer


def run_command(
    directories: Annotated[
        list[Path] | None, typer.Argument(metavar="[DIR]...", help="Unpacked downloads, or datasets to --check.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The output directory for train/ and test/.")
    ] = None,
    check: Annotated[bool, typer.Option("--check", help="Read every file of each dataset, and report.")] = False,
    label: Annotated[
        list[str] | None, typer.Option(help="With --check: a class value, colour or COCO category. Repeatable.")
    ] = None,
    classes: Annotated[
        list[str] | None, typer.Option(metavar="A,B,...", help="With --check: NAME or NAME=LABEL for each class.")
    ] = None,
    ignore_label: Annotated[
        list[str] | None, typer.Option(help="With --check: a value, colour or category to ignore. Repeatable.")
    ] = None,
) -> None:
    """List the public datasets, arrange downloads of them, or check your own.

    Without DIR: each public set's URL, terms and citation. With DOWNLOAD... -o DIR: copy the downloads into
    the standard split (DIR/train/kvasir, DIR/test/etis and so on). Nothing is downloaded or overwritten.
    """
    from endolens.core.errors import UsageError

    if directories and check and not output:
        _print_check(directories, label or [], classes or [], ignore_label or [])
    elif directories and output and not (check or label or classes or ignore_label):
        _arrange_sets(directories, output)
    elif not (directories or output or check or label or classes or ignore_label):
        _print_sources()
    else:
        raise UsageError("Give `DOWNLOAD... -o DIR` to arrange downloads, or `DATASET... --check` to check datasets.")


def _print_sources() -> None:
    from endolens.datasets.public.catalogue import PUBLIC_SETS, PUBLIC_SOURCES

    for key, source in PUBLIC_SOURCES.items():
        sets = ", ".join(name for name, public in PUBLIC_SETS.items() if public.uses_source(key))
        print(f"{source.title}\n  From:  {source.url}\n  Terms: {source.terms}\n  Cite:  {source.citation}")
        print(f"  Makes: {sets}{', and the five standard test sets' if key == 'pranet' else ''}\n")
    print("Download and unpack the ones you need, then run: endolens datasets DOWNLOADS -o data")


def _arrange_sets(downloads: list[Path], output: Path) -> None:
    from endolens.datasets.errors import DatasetError
    from endolens.datasets.public.arrange import arrange_downloads

    result = arrange_downloads(downloads, output)
    for name, frame_count in result.written.items():
        print(f"{output / name}: {frame_count} frames")
    for name in result.existing:
        print(f"{output / name}: already exists, unchanged")
    if result.absent:
        print(f"Not among the downloads: {', '.join(result.absent)}")
    if result.problems:
        raise DatasetError(result.problems)


def _print_check(directories: list[Path], labels: list[str], classes: list[str], ignore_labels: list[str]) -> None:
    from endolens.datasets.checks import check_datasets
    from endolens.datasets.folder import open_datasets
    from endolens.datasets.labels import split_classes
    from endolens.workspace.dataset import open_path_or_workspace

    opened = open_datasets(
        directories,
        labels,
        classes=split_classes(classes),
        ignore_labels=ignore_labels,
        defer_problems=True,
        opener=open_path_or_workspace,
    )
    print(*check_datasets(opened).notes, "No problems found.", sep="\n")
