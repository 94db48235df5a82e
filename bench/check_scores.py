"""Check `lockstep bleu --baseline` against sacreBLEU. Prints a line for each figure."""

from __future__ import annotations

import argparse
import json
import math
import subprocess
import sys
from pathlib import Path

from sacrebleu.metrics import BLEU, CHRF
from sacrebleu.significance import PairedTest

RESAMPLES = 1000
P_VALUES = {"BLEU": "p_value", "chrF2": "chrf_p_value", "chrF2++": "chrf_plus_plus_p_value"}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary")
    parser.add_argument("translation")
    parser.add_argument("baseline")
    parser.add_argument("references", nargs="+")
    arguments = parser.parse_args()
    command = [arguments.binary, "bleu", "--json", "--translation", arguments.translation]
    command += ["--baseline", arguments.baseline, "--reference", *arguments.references]
    ours = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)

    files = [arguments.translation, arguments.baseline, *arguments.references]
    system, baseline, *references = (Path(file).read_text(encoding="utf-8").split("\n")[:-1] for file in files)
    metrics = {"bleu": BLEU(), "chrf": CHRF(), "chrf_plus_plus": CHRF(word_order=2)}
    scores = {name: metric.corpus_score(system, references) for name, metric in metrics.items()}
    rows = [(name, ours[name], score.score, 1e-9) for name, score in scores.items()]
    rows += [("precision", *both, 1e-9) for both in zip(ours["precisions"], scores["bleu"].precisions)]
    rows += [("brevity_penalty", ours["brevity_penalty"], scores["bleu"].bp, 1e-9)]
    rows += [("length_ratio", ours["length_ratio"], scores["bleu"].ratio, 1e-9)]
    systems = [("baseline", baseline), ("system", system)]
    _, results = PairedTest(systems, metrics, references, test_type="bs", n_samples=RESAMPLES)()
    for metric, name in P_VALUES.items():
        theirs = results[metric][1].p_value
        # Three standard errors of the difference between two estimates.
        rows.append((name, ours[name], theirs, 3 * math.sqrt(2 * theirs * (1 - theirs) / RESAMPLES)))

    for name, own, theirs, tolerance in rows:
        print(f"{name}: {own:.6f} against {theirs:.6f}{'' if abs(own - theirs) <= tolerance else ', WHICH DIFFERS'}")
    return int(any(abs(own - theirs) > tolerance for _, own, theirs, tolerance in rows))


if __name__ == "__main__":
    sys.exit(main())
