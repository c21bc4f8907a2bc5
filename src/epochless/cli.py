"""The command `epochless`: run, ls, clear and doctor."""

import argparse
import os
import re
import shutil
import sys
import time
from collections.abc import Sequence

from epochless._api import doctor
from epochless._cache import decoded
from epochless._cache.options import NAMED
from epochless._run.launch import launch
from epochless._store.disk import layout
from epochless._store.remote import inventory
from epochless._store.shm.segment import BYTES, ENTRIES, Segment
from epochless._system.sizes import format_size

_PLACE = "a folder that was given as directory=, or a URL that was given as remote="
_MOST_SHOWN = 4  # settings in a row of `ls`
_UNITS = {"second": 1, "minute": 60, "hour": 3600, "hr": 3600, "day": 86400, "week": 604800, "month": 2592000}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="epochless", description="Run a program faster, or look at its caches.")
    commands = parser.add_subparsers(dest="command", required=True)
    usage = "epochless run [options] SCRIPT [ARGS], or -m MODULE [ARGS]"
    running = commands.add_parser(
        "run", usage=usage, allow_abbrev=False, help="run an unchanged program with our loader and a cache"
    )
    running.add_argument("--memory", metavar="SIZE", help="each cache's budget, such as 20GB or 50%%")
    running.add_argument("--directory", metavar="FOLDER", help="keep samples on disk too, for later runs")
    running.add_argument(
        "--threads", metavar="N", help="load this many samples at once in each worker, from slow storage"
    )
    listing = commands.add_parser("ls", help="list the live named caches, or what a folder or a server holds")
    listing.add_argument("directory", nargs="?", metavar="PLACE", help=_PLACE)
    clearing = commands.add_parser("clear", help="remove what epochless wrote in a folder or on a server")
    clearing.add_argument("directory", metavar="PLACE", help=_PLACE)
    clearing.add_argument("source", nargs="?", help="only this one: its name, or the start of its identity")
    clearing.add_argument(
        "--unused", type=_seconds, metavar="TIME", help="only those unused for this long, such as 30d"
    )
    commands.add_parser("doctor", help="check versions, memory and limits, with advice")
    ours, program = _without_the_program(list(sys.argv[1:] if arguments is None else arguments))
    options = parser.parse_args(ours)
    try:
        if options.command == "run":
            if not program:
                running.error("give a script, or -m and a module")
            launch(program, options.memory, options.directory, options.threads)
        if options.command == "doctor":
            print(doctor.report())
        elif "://" in (options.directory or ""):
            url, is_listing = options.directory, options.command == "ls"
            print(_on_server(url) if is_listing else _clear_server(url, options.source, options.unused))
        elif options.command == "clear":
            print(_clear(options.directory, options.source, options.unused))
        else:
            print(_live_caches() if options.directory is None else _stored(options.directory))
    except (ImportError, OSError, ValueError) as error:
        print(f"epochless: {error}", file=sys.stderr)
        return 1
    return 0


def _without_the_program(words: list[str]) -> tuple[list[str], list[str]]:
    """Ours end at the first word that is none of our options. All from there on is Python's."""
    at = 1 if words[:1] == ["run"] else len(words)
    while at < len(words) and (words[at] == "-h" or (words[at].startswith("--") and words[at] != "--")):
        at += 1 if "=" in words[at] or words[at] in ("-h", "--help") else 2
    program = words[at + (words[at : at + 1] == ["--"]) :]
    is_python = bool(program) and re.fullmatch(r"python[\d.]*", program[0]) and not os.path.exists(program[0])
    if program and not (is_python or program[0].startswith("-") or os.path.exists(program[0])):
        program[0] = shutil.which(program[0]) or program[0]  # a package's command, such as yolo or torchrun
    return words[:at], program[bool(is_python) :]


def _live_caches() -> str:
    rows = []
    for segment, holders in Segment.living(NAMED).items():
        kind, _, name = segment.title.partition("\t")
        processes = " ".join(map(str, sorted(holders - {os.getpid()})))
        if kind == decoded.KIND and not segment.words[ENTRIES]:
            continue
        rows.append((name, kind, f"{segment.words[ENTRIES]:,}", format_size(segment.words[BYTES]), processes))
    return _table(("NAME", "KIND", "ENTRIES", "SIZE", "PROCESSES"), sorted(rows)) or "No named cache is alive."


def _stored(directory: str) -> str:
    sources = layout.list_folder(directory)
    rows = [
        (
            *(source.label, source.identity.hex()[:12], f"{source.entries:,}", format_size(source.bytes)),
            *(time.strftime("%Y-%m-%d %H:%M", time.localtime(source.used)), source.origin or "(not recorded)"),
            _difference(source, [each for each in sources if each.label == source.label and each is not source]),
        )
        for source in sources
    ]
    heads = "SOURCE", "IDENTITY", "ENTRIES", "SIZE", "LAST USED", "MADE BY", "DIFFERS IN" * any(row[-1] for row in rows)
    return _table(heads, rows) or f"{directory} holds no cached samples."


def _difference(source: layout.StoredSource, namesakes: list[layout.StoredSource]) -> str:
    described = [set(each.settings) for each in namesakes if each.settings]
    if not (source.settings and described):
        return "(unknown)" if namesakes else ""
    own = [line for line in source.settings if not all(line in other for other in described)]
    is_ambiguous = not own or set(source.settings) in described
    return ", ".join(own[:_MOST_SHOWN] + ["..."] * (len(own) > _MOST_SHOWN) + ["code or data"] * is_ambiguous)


def _clear(directory: str, name: str | None, unused: float | None) -> str:
    identity = None if name is None else _identity_of(directory, name)

    def is_chosen(source: layout.StoredSource) -> bool:
        return identity in (None, source.identity) and (unused is None or time.time() - source.used >= unused)

    removed = layout.clear_folder(directory, None if name is None and unused is None else is_chosen)
    entries, size = sum(source.entries for source in removed), sum(source.bytes for source in removed)
    return f"Removed {entries:,} entries ({format_size(size)}) from {directory}."


def _identity_of(directory: str, name: str) -> bytes:
    sources = layout.list_folder(directory)
    found = [each for each in sources if each.label in (name, name + "()")]
    found = found or [each for each in sources if name and each.identity.hex().startswith(name.lower())]
    if len(found) != 1:
        what = f"{len(found)} sources are" if found else "no source is"
        raise ValueError(f"{what} called {name!r} in {directory}. Give an identity that `epochless ls` shows.")
    return found[0].identity


def _on_server(url: str) -> str:
    server = inventory.Inventory(url)
    rows = [
        (source.identity[:12], f"{source.entries:,}", format_size(source.bytes), str(len(source.nodes)))
        for source in server.sources()
    ]
    return _table(("IDENTITY", "ENTRIES", "SIZE", "NODES"), rows) or f"{server.shown} holds no cached samples."


def _clear_server(url: str, identity: str | None, unused: float | None) -> str:
    if unused is not None:
        raise ValueError("a server does not record when a source was last used. Leave out --unused.")
    server = inventory.Inventory(url)
    sources = server.sources()
    if identity is not None:
        sources = [each for each in sources if identity and each.identity.startswith(identity.lower())]
        if len(sources) != 1:
            what = f"{len(sources)} identities start" if sources else "no identity starts"
            raise ValueError(
                f"{what} with {identity!r} on {server.shown}. A server keeps no names of sources, "
                "so give an identity that `epochless ls` shows."
            )
    server.clear(None if identity is None else sources[0].identity)
    entries, size = sum(source.entries for source in sources), sum(source.bytes for source in sources)
    return f"Removed {entries:,} entries ({format_size(size)}) from {server.shown}."


def _seconds(text: str) -> float:
    match = re.fullmatch(r"(\d+\.?\d*)\s*([a-z]+)", text.strip().lower())
    units = [
        seconds for unit, seconds in _UNITS.items() if match and unit.startswith(match[2].removesuffix("s") or "s")
    ]
    if not match or len(set(units)) != 1:  # an m may be minutes or months
        raise argparse.ArgumentTypeError(f'{text!r} is not a length of time, such as 30d, 12h, 5min or "2 weeks"')
    return float(match[1]) * units[0]


def _table(heads: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [[cell if cell.isprintable() else ascii(cell) for cell in row] for row in (heads, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines) if rows else ""
