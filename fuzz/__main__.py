"""Fuzzes one parser with atheris: `python -m fuzz TARGET [libFuzzer options]`."""

import sys
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["lorafleet"]):
    from fuzz.targets import TARGETS


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1] not in TARGETS:
        sys.exit(f"usage: python -m fuzz {'|'.join(TARGETS)} [libFuzzer options]")
    target, folder = TARGETS[sys.argv[1]], Path("build", "fuzz", sys.argv[1])
    corpus, words = folder / "corpus", folder / "words"
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(target.seeds):
        (corpus / f"seed-{number}").write_bytes(seed)
    escaped = ("".join(f"\\x{byte:02x}" for byte in w.encode()) for w in target.words.split())
    words.write_text("".join(f'"{word}"\n' for word in escaped))
    defaults = ["-max_total_time=180", "-timeout=20", "-rss_limit_mb=1024", "-max_len=4096"]
    files = [f"-dict={words}", f"-artifact_prefix={folder}/"]
    atheris.Setup([sys.argv[0], *defaults, *files, *sys.argv[2:], str(corpus)], target.run)
    atheris.Fuzz()


main()
