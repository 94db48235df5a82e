"""Plant noise of each kind in a clean corpus, and count what `--clean` removes. Prints one JSON object."""

from __future__ import annotations

import argparse
import json
import random
import subprocess
import sys
import tempfile
import unicodedata
from collections import Counter
from pathlib import Path

LEAST_NOISE_REMOVED, MOST_CLEAN_REMOVED = 0.95, 0.01
LATIN, CYRILLIC = "abcdefghijklmnopqrstuvwxyzäöüß", "абцдефгхийклмнопчрстувшжызэёющ"
TO_CYRILLIC = str.maketrans(LATIN + LATIN[:-1].upper(), CYRILLIC + CYRILLIC[:-1].upper())

Pair = tuple[str, str]


def near(text: str, chance: random.Random) -> str:
    changes = [text.upper(), text.lower(), text.replace(" ", "  "), text + " !", text.rstrip(".。")]
    return chance.choice([*changes, unicodedata.normalize("NFD", text)])


def planted(clean: list[Pair], test: list[Pair], chance: random.Random) -> list[tuple[str, Pair]]:
    """Each kind is a twentieth of the clean pairs."""
    is_latin = sum(unicodedata.name(target[0], "").startswith("LATIN") for _, target in clean) > len(clean) / 2
    noise = []
    for source, target in chance.sample(clean, len(clean) // 20):
        others = chance.sample(clean, 6)
        noise += [
            ("duplicates", (source, target)),
            ("near duplicates", (near(source, chance), near(target, chance))),
            ("copies", (source, source)),
            ("too long", (source, " ".join([target] + [other for _, other in others[: chance.randint(3, 5)]]))),
            ("too short", (source, target[: max(2, len(target) // 8)])),
            ("wrong script", (source, target.translate(TO_CYRILLIC) if is_latin else others[5][0])),
        ]
    return noise + [("test set", pair) for pair in test]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path)
    parser.add_argument("sides", type=Path, nargs=2, metavar="FILE", help="English, and its translations")
    parser.add_argument("--cyrillic", action="store_true", help="transliterate the translations first")
    arguments = parser.parse_args()
    sources, targets = (path.read_text(encoding="utf-8").split("\n")[:-1] for path in arguments.sides)
    targets = [target.translate(TO_CYRILLIC) for target in targets] if arguments.cyrillic else targets
    pairs = list(zip(map(str.strip, sources), map(str.strip, targets)))
    test, clean = pairs[: len(pairs) // 30], pairs[len(pairs) // 30 :]
    corpus = [("clean", pair) for pair in clean] + planted(clean, test, random.Random(1))

    with tempfile.TemporaryDirectory() as folder:
        for name, written in [("corpus", [pair for _, pair in corpus]), ("test", test)]:
            Path(folder, f"{name}.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in written))
        flags = "prepare --corpus corpus.jsonl --bleu-corpus test.jsonl --clean --vocab-size 4000 --max-length 4096"
        command = [str(arguments.binary.resolve()), *flags.split(), "--output", "store"]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
        with open(Path(folder, "store", "dropped.jsonl"), encoding="utf-8") as dropped:
            removed = Counter(corpus[json.loads(line)["line"] - 1][0] for line in dropped)
    shares = {kind: removed[kind] / count for kind, count in Counter(kind for kind, _ in corpus).items()}
    shares["all noise"] = (sum(removed.values()) - removed["clean"]) / (len(corpus) - len(clean))
    print(json.dumps({kind: round(share, 4) for kind, share in shares.items()}))
    return int(shares["all noise"] < LEAST_NOISE_REMOVED or shares["clean"] >= MOST_CLEAN_REMOVED)


if __name__ == "__main__":
    sys.exit(main())
