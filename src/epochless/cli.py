"""The command `epochless`: ls, clear and doctor."""

import argparse
import os
import sys
from collections.abc import Sequence

from epochless import _doctor as doctor
from epochless._cache.options import NAMED
from epochless._sizes import format_size
from epochless._store.disk import layout
from epochless._store.shm.segment import BYTES, ENTRIES, Segment


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="epochless", description="Look at epochless's caches, and at this machine.")
    commands = parser.add_subparsers(dest="command", required=True)
    listing = commands.add_parser("ls", help="list the live named caches, or what a cache folder holds")
    listing.add_argument("directory", nargs="?", help="a folder that was given as directory=")
    clearing = commands.add_parser("clear", help="remove what epochless wrote in a folder, and nothing else")
    clearing.add_argument("directory", help="a folder that was given as directory=")
    commands.add_parser("doctor", help="check versions, memory and limits, with advice")
    options = parser.parse_args(arguments)
    try:
        if options.command == "doctor":
            print(doctor.report())
        elif options.command == "clear":
            print(_clear(options.directory))
        else:
            print(_live_caches() if options.directory is None else _stored(options.directory))
    except (OSError, ValueError) as error:
        print(f"epochless: {error}", file=sys.stderr)
        return 1
    return 0


def _live_caches() -> str:
    rows = []
    for segment, holders in Segment.living(NAMED).items():
        kind, _, name = segment.title.partition("\t")
        processes = " ".join(map(str, sorted(holders - {os.getpid()})))
        rows.append((name, kind, f"{segment.words[ENTRIES]:,}", format_size(segment.words[BYTES]), processes))
    return _table(("NAME", "KIND", "ENTRIES", "SIZE", "PROCESSES"), sorted(rows)) or "No named cache is alive."


def _stored(directory: str) -> str:
    rows = [
        (source.label, source.identity.hex()[:12], f"{source.entries:,}", format_size(source.bytes))
        for source in layout.list_folder(directory)
    ]
    return _table(("SOURCE", "IDENTITY", "ENTRIES", "SIZE"), rows) or f"{directory} holds no cached samples."


def _clear(directory: str) -> str:
    removed = layout.clear_folder(directory)
    entries, size = sum(source.entries for source in removed), sum(source.bytes for source in removed)
    return f"Removed {entries:,} entries ({format_size(size)}) from {directory}."


def _table(heads: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [[cell if cell.isprintable() else ascii(cell) for cell in row] for row in (heads, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines) if rows else ""
