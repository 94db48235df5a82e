"""Check that one corpus trains to the same bits in every format, as the real writers save it.

It needs pyarrow, translate-toolkit and LibreOffice's `soffice`. Prints a line for each file.
"""

from __future__ import annotations

import argparse
import csv
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import pyarrow
import pyarrow.parquet
from translate.storage import tmx, xliff, xliff2

TINY = "--hidden-size 8 --num-heads 1 --filter-size 8 --num-hidden-layers 1 --train-steps 3 --device cpu --threads 1"
AWKWARD = [
    ('Click "Back" to leave.', 'Klicken Sie auf "Zurück".'),
    ('"Go!"', '"Geh!"'),
    ("Red, green; or blue?", "Rot, grün; oder blau?"),
    ("Fish & chips <b>cost</b> 5", "Fisch & Pommes <b>kosten</b> 5"),
    ("Two  spaces, and a\nline break.", "Zwei  Leerzeichen und ein\nUmbruch."),
    ("The cat 🐈 sleeps.", "Die Katze 猫 schläft."),
]
# LibreOffice's filter options: the delimiter, the quotation mark, the encoding, and last whether all text is quoted.
OFFICE = {"office.csv": "59,34,76,1,,0,false", "office-quoted.csv": "44,34,76,1,,0,true", "office.tsv": "9,34,65535,1"}

Pairs = list[tuple[str, str]]


def write_tables(pairs: Pairs, folder: Path) -> None:
    for name, delimiter, encoding in [("python.csv", ",", "utf-8-sig"), ("python.tsv", "\t", "utf-8")]:
        with open(folder / name, "w", encoding=encoding, newline="") as file:
            csv.writer(file, delimiter=delimiter).writerows([("en", "de"), *pairs])
    with tempfile.TemporaryDirectory() as scratch:
        office = ["soffice", f"-env:UserInstallation=file://{scratch}", "--headless"]
        for name, options in OFFICE.items():
            command = [*office, "--infilter=CSV:44,34,76,1,1/2/2/2", "--convert-to"]
            command += [f"csv:Text - txt - csv (StarCalc):{options}", "--outdir", scratch, str(folder / "python.csv")]
            subprocess.run(command, check=True, capture_output=True)
            (folder / name).write_bytes((Path(scratch) / "python.csv").read_bytes())


def write_data_sets(pairs: Pairs, folder: Path) -> None:
    records = [{"id": str(at), "translation": {"de": de, "en": en}} for at, (en, de) in enumerate(pairs)]
    (folder / "hub.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), folder / "hub.parquet")
    flat = pyarrow.Table.from_pylist([{"score": 0.5, "de": de, "en": en} for en, de in [*pairs, ("Alone", None)]])
    for codec, version in [("zstd", "2.0"), ("gzip", "1.0"), ("lz4", "1.0")]:
        path = folder / f"{codec}.parquet"
        pyarrow.parquet.write_table(flat, path, compression=codec, data_page_version=version, row_group_size=100)


def write_memories(pairs: Pairs, folder: Path) -> None:
    memory = tmx.tmxfile(sourcelanguage="EN-US")
    for en, de in pairs:
        memory.addtranslation(en, "EN-US", de, "DE-DE")
    (folder / "toolkit.tmx").write_bytes(bytes(memory))
    for name, job in [("toolkit.xlf", xliff.xlifffile()), ("toolkit-2.xlf", xliff2.Xliff2File())]:
        job.setsourcelanguage("en")
        job.settargetlanguage("de")
        for en, de in pairs:
            job.addsourceunit(en).target = de
        job.addsourceunit("Not yet translated.")
        (folder / name).write_bytes(bytes(job))


def weights(binary: Path, *corpus: object) -> bytes:
    with tempfile.TemporaryDirectory() as run:
        command = [binary, "train", "--model-dir", run, "--vocab-size", 400, *TINY.split(), *corpus]
        ended = subprocess.run(list(map(str, command)), capture_output=True, text=True)
        if ended.returncode:
            sys.exit(ended.stderr)
        return (Path(run) / "checkpoints" / "step-3" / "model.safetensors").read_bytes()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path)
    parser.add_argument("output", type=Path, help="a new folder for the files")
    parser.add_argument("--pairs", type=Path, nargs=2, metavar=("EN", "DE"), help="more than the few built in")
    arguments = parser.parse_args()
    sides = [path.read_text(encoding="utf-8").split("\n")[:-1] for path in arguments.pairs or []]
    pairs = AWKWARD + [(en.strip(), de.strip()) for en, de in zip(*sides)]
    folder = arguments.output
    folder.mkdir(parents=True)
    for write in (write_tables, write_data_sets, write_memories):
        write(pairs, folder)
    files = sorted(folder.iterdir())
    for side, language in enumerate(["en", "de"]):
        lines = (pair[side].replace("\n", " ") + "\n" for pair in pairs)
        (folder / f"plain.{language}").write_text("".join(lines), encoding="utf-8")

    plain = weights(arguments.binary, "--source", folder / "plain.en", "--target", folder / "plain.de")
    failures = 0
    for file in files:
        is_same = weights(arguments.binary, "--corpus", file, "--source-lang", "en", "--target-lang", "de") == plain
        failures += not is_same
        print(f"{file.name}: {'the same bits' if is_same else 'OTHER BITS'}")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
