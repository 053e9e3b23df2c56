"""The command line. A command imports what it needs when it runs, so that --help is quick."""

import os
from collections.abc import Callable
from typing import Any

import click

from ssdcache._base import cluster, parse
from ssdcache._cli.output import FAILED, INVALID, printable


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted([*self.commands, "site"])

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name == "site":
            from ssdcache._cli.site import site

            return site
        return super().get_command(ctx, cmd_name)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (OSError, ValueError, ImportError) as error:
            click.echo(f"ssdcache: {printable(str(error))}", err=True)
            ctx.exit(INVALID if type(error) is ValueError else FAILED)


def _parsed(convert: Callable[[object, str], Any]) -> Any:
    return lambda _, option, value: None if value is None else convert(value, option.opts[0])


def _shared(command: Any) -> Any:
    place = "Where the cache is. [default: $SSDCACHE_DIR, else node-local scratch]"
    command = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")(
        command
    )
    return click.option("--cache-dir", metavar="DIR", help=place)(command)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="ssdcache")
def main() -> None:
    """Make training data on slow network storage feel local."""
    # `run` starts without the cost of logging, and its command would inherit the variable.
    if (command := click.get_current_context().invoked_subcommand) != "run":
        import logging

        logging.basicConfig(format="ssdcache: %(message)s")
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # else they spin as NumPy is imported
    if command not in ("run", "doctor"):
        os.environ[cluster.SWITCH] = "0"  # on each node, a command sees to that node's cache alone


@main.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", metavar="[--] COMMAND...", nargs=-1, required=True)
@click.option("--root", "roots", metavar="DIR", multiple=True, required=True, help="What to cache.")
@click.option("--placement", type=click.Choice(["native", "nearby"]), help="The samples' order.")
@click.option("--cache-dir", metavar="DIR", help="Where the cache is.")
@click.option("--max-size", metavar="SIZE", help="The cache's cap, such as 500G or 80%.")
@click.option("--immutable", is_flag=True, help="Never check a cached file against the source.")
def run(**options: Any) -> None:
    """Run a command whose Python scripts read through the cache, with no line changed.

    The batches stay the same. With --placement nearby the order changes, so that samples return
    to the node that has them. Signals and the exit code are the command's own.
    """
    from ssdcache._cli.run import run

    run(**options)


@main.command()
@click.argument("sources", metavar="SOURCE...", nargs=-1)
@click.option("--file-list", metavar="FILE", help="Only the files it names, relative to SOURCE.")
@click.option("--name-column", metavar="NAME", help="The list's column of file names.")
@click.option("--filter", "filters", metavar="GLOB", multiple=True, help="Only matching names.")
@click.option("--webdataset", is_flag=True, help="The SOURCEs are the shards of one WebDataset.")
@click.option("--shard", metavar="I/N|auto", help="Only share I (from 0) of N, or this node's.")
@click.option("--max-size", metavar="SIZE", help="The cache's cap, such as 500G or 80%.")
@click.option("--max-in-flight", type=click.IntRange(1), metavar="N", help="Requests at once.")
@click.option("--bwlimit", metavar="SIZE", callback=_parsed(parse.size), help="Bytes a second.")
@click.option("--deadline", metavar="TIME", callback=_parsed(parse.seconds), help="Stop after it.")
@click.option("--processes", type=click.IntRange(1), metavar="N", help="[default: by the cores]")
@click.option("--dry-run", is_flag=True, help="List and count, but fetch no file.")
@_shared
def warm(**options: Any) -> None:
    """Fetch folders, URLs or the files of a list into the cache.

    A SOURCE that ends in .txt, .lst, .csv or .tsv is read as a list. An archive is fetched as one
    file, or member by member if it is written with a final slash.

    Exit codes: 0 all is readable from the SSD, 1 something failed, 2 bad arguments or list,
    3 something did not fit, 4 the deadline passed, 130 or 143 stopped by a signal.
    """
    from ssdcache._cli.warm import run

    run(**options)


@main.command()
@click.argument("sources", metavar="TAR...", nargs=-1, required=True)
@click.option("-o", "--output", "folder", metavar="DIR", help="[default: beside each tar]")
@click.option("--force", is_flag=True, help="Scan even where a good index exists.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def index(**options: Any) -> None:
    """Save where the members of tar archives lie, so that no node has to scan them.

    A TAR may be a folder of them, a glob or a pattern with braces. Jobs find an index beside its
    tar, or in the folder that $SSDCACHE_INDEX_DIR names.

    Exit codes: 0 all are indexed, 1 something failed, 2 bad arguments.
    """
    from ssdcache._cli.index import run

    run(**options)


@main.command()
@click.option("--watch", is_flag=True, help="Show the live jobs, every second.")
@click.option("--prometheus", is_flag=True, help="Print metrics for the node exporter.")
@_shared
def status(**options: Any) -> None:
    """Show the cached datasets and the live jobs. Exits 0."""
    from ssdcache._cli.status import run

    run(**options)


@main.command()
@_shared
def verify(**options: Any) -> None:
    """Check every checksum, and drop what is damaged.

    Exit codes: 0 all is sound, 1 damage was found and dropped.
    """
    from ssdcache._cli.upkeep import verify

    verify(**options)


@main.command()
@click.argument("sources", metavar="[SOURCE]...", nargs=-1)
@click.option("--older-than", metavar="TIME", callback=_parsed(parse.seconds), help="Such as 7d.")
@click.option("--all", "everything", is_flag=True, help="Evict everything.")
@_shared
def evict(**options: Any) -> None:
    """Delete cached data by source, by age or both. What a live job uses is spared.

    Exit codes: 0 done, 2 bad arguments.
    """
    from ssdcache._cli.upkeep import evict

    evict(**options)


@main.command()
@click.argument("source")
@click.option("--file-list", metavar="FILE", help="The files to try, relative to SOURCE.")
@_shared
def doctor(**options: Any) -> None:
    """Measure the source and this node, and suggest settings.

    Under a launcher of several nodes, it also tells whether they reach each other, and how fast.

    Exit codes: 0 measured, 1 the source cannot be read.
    """
    from ssdcache._cli.doctor import run

    run(**options)


@main.command()
@click.option(
    "-o",
    "--output",
    "output_path",
    metavar="FILE",
    default="ssdcache-report.html",
    show_default=True,
)
@_shared
def report(**options: Any) -> None:
    """Write an HTML page of the latest run.

    Exit codes: 0 written, 1 there is no run to report.
    """
    from ssdcache._cli.report import run

    run(**options)


@main.command()
@click.argument("folder", required=False)
@click.option("--latency-ms", type=click.FloatRange(0), default=2.0, show_default=True)
def demo(**options: Any) -> None:
    """Time two epochs through DALI with no cache, with ssdcache and from a local copy.

    The network's latency is simulated. FOLDER holds JPEG or PNG images; by default some are made.
    """
    from ssdcache._cli.demo import run

    run(**options)
