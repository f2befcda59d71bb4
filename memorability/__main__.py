"""Entry point of the `memorability` command."""

__lazy_modules__ = ["memorability.cli", "memorability.cli.pipes"]

import sys

from memorability.cli import run_command
from memorability.cli.pipes import ignore_broken_pipes
from memorability_core.cpu_count import limit_library_threads


def main() -> None:
    """Set the native libraries' thread limits before NumPy is imported, and run the CLI."""
    limit_library_threads()

    ignore_broken_pipes()
    run_command(sys.argv[1:])


if __name__ == "__main__":
    main()
