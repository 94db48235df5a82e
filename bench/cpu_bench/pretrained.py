"""The rows for pretrained models: t5-small, and random weights in the sizes of OPUS-MT and NLLB-600M."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from gpu_check.outcome import Outcome, Problem, Verdict
from gpu_check.runs import json_lines, tokens_and_seconds

from .memory import PeakMemory
from .programs import BEAM_SIZE, PEERS, Programs
from .race import Finding, Measurement, Setup, race

BATCH_TOKENS = 2048
TIMED_SENTENCES = 128
OUR_BATCH = 64
# CTranslate2's names for the precisions.
COMPUTE_TYPES = {"fp32": "float32", "int8": "int8"}
# For CTranslate2, each a batch size and further flags.
CTRANSLATE2_SETUPS = ((8, "--packed"), (32, ""), (32, "--packed"), (128, "--packed"))
TRAINING_PAIRS = 6000
NLLB_SENTENCES, NLLB_SOURCE_LENGTH = 64, 30


@dataclass(frozen=True)
class Pretrained:
    # On the hub, or else a size that peers/random_model.py knows.
    name: str
    prefix: str = ""
    lengths: str = "--max-decode-length 100"

    def locate(self, programs: Programs) -> tuple[str, str]:
        """As lockstep names it, and as the peers do."""
        if programs.is_toy:
            raise Problem(Verdict.SKIPPED, "a pretrained model has no toy size")
        if "/" in self.name:
            return f"hf://{self.name}", self.name
        if not (programs.folder / self.name).exists():
            programs.run("transformers", programs.python, PEERS / "random_model.py", self.name, self.name)
        return self.name, self.name


T5_SMALL = Pretrained("google-t5/t5-small", "translate English to German: ")
# Random weights never end a sentence, so each gets Multi30k's mean length.
OPUS_MT = Pretrained("opus-mt", lengths="--min-length 19 --max-decode-length 20")
NLLB = Pretrained("nllb", lengths="--min-length 99 --max-decode-length 100")


def fine_tuning(model: Pretrained, programs: Programs, outcome: Outcome) -> list[Finding]:
    our_name, their_name = model.locate(programs)
    steps = 1 + (10 if programs.is_thorough else 2)
    flags: list[object] = ["--source-prefix", model.prefix, "--batch-size", BATCH_TOKENS, "--threads", programs.cores]
    for flag, name in (("--source", "train.en"), ("--target", "train.de")):
        flags += [flag, programs.write_lines(f"first.{name}", programs.corpus.lines(name)[:TRAINING_PAIRS])]
    outcome.say(f"Fine-tuning {model.name} in fp32 on batches of {BATCH_TOKENS} tokens, on all cores.")

    def time_lockstep() -> Measurement:
        """One more step keeps the checkpoint out of the timed ones."""
        memory = PeakMemory()
        own = f"--init-from {our_name} --dtype fp32 --train-steps {steps + 1} --log-steps 1"
        tokens, seconds = tokens_and_seconds(programs.train("run", own, *flags, memory=memory).events()[:steps])
        return Measurement(tokens / seconds, memory.mebibytes)

    def time_transformers() -> Measurement:
        figures = programs.peer("transformers", PEERS / "tune_hf.py", their_name, *flags, "--steps", steps)
        return Measurement(figures["target_tokens_per_second"], figures["peak_rss_mib"])

    sides = [[Setup("lockstep", time_lockstep)], [Setup("transformers", time_transformers)]]
    ours, theirs = race(outcome, sides, programs.rounds, "target tokens")
    return [Finding("speed over transformers'", ours.speed / theirs.speed)]


def ctranslate2_setups(compute_type: str, time: Callable[[int, str], Measurement]) -> list[Setup]:
    return [
        Setup(f"CTranslate2 {compute_type}, batches of {batch} {more}".strip(), partial(time, batch, more))
        for batch, more in CTRANSLATE2_SETUPS
    ]


def decoding(model: Pretrained, programs: Programs, outcome: Outcome) -> list[Finding]:
    our_name, their_name = model.locate(programs)
    sentences = 1000 if programs.is_thorough else TIMED_SENTENCES
    sources, references = zip(*map(programs.test_set, (4, sentences)))
    flags: list[object] = ["--source-prefix", model.prefix, "--beam-size", BEAM_SIZE, *model.lengths.split()]
    outcome.say(f"{sentences} test sentences with {model.name}, with a beam of {BEAM_SIZE} on one thread.")

    def time_lockstep(dtype: str) -> Measurement:
        """The first test set warms up."""
        memory = PeakMemory()
        own = f"eval --json --device cpu --threads 1 --model {our_name} --dtype {dtype}".split()
        own += ["--decode-batch-size", str(OUR_BATCH)]
        files = ["--bleu-source", *sources, "--bleu-ref", *references]
        output = programs.run("`lockstep eval`", programs.binary, *own, *flags, *files, memory=memory).output
        return Measurement(json_lines(output)[-1]["sentences_per_second"], memory.mebibytes)

    converted = f"converted-{model.name.replace('/', '-')}"
    converter = ["-m", "ctranslate2.converters.transformers", "--model", their_name, "--output_dir", converted]
    programs.run("CTranslate2's converter", programs.python, *converter)

    def time_ctranslate2(compute_type: str, batch: int, more: str) -> Measurement:
        own = [
            converted,
            "--compute-type",
            compute_type,
            "--input",
            sources[-1],
            "--decode-batch-size",
            batch,
            *more.split(),
        ]
        figures = programs.peer("CTranslate2", PEERS / "translate_ct2_pretrained.py", their_name, *own, *flags)
        return Measurement(figures["sentences_per_second"], figures["peak_rss_mib"])

    sides = []
    for dtype, compute_type in COMPUTE_TYPES.items():
        sides.append([Setup(f"lockstep {dtype}, batches of {OUR_BATCH}", partial(time_lockstep, dtype))])
        sides.append(ctranslate2_setups(compute_type, partial(time_ctranslate2, compute_type)))
    best = race(outcome, sides, programs.rounds, "sentences")
    our_fp32, their_fp32, our_int8, their_int8 = (setup.speed for setup in best)
    return [
        Finding("fp32 speed over CTranslate2's best", our_fp32 / their_fp32, least=1.5),
        Finding("int8 speed over CTranslate2's best", our_int8 / their_int8, least=1.5),
        Finding("int8 speed over fp32", our_int8 / our_fp32, least=1.0),
    ]


def decoding_memory(programs: Programs, outcome: Outcome) -> list[Finding]:
    """The search is the folder's own, which is greedy. The sentences are long enough to fill the whole KV cache."""
    name, _ = NLLB.locate(programs)
    weights = sum(file.stat().st_size for file in (programs.folder / name).glob("*.safetensors")) / 2**20
    lines = (" ".join(str(4 + line + at) for at in range(NLLB_SOURCE_LENGTH)) for line in range(NLLB_SENTENCES))
    flags = ["--model", name, "--ids", "--device", "cpu", "--input", programs.write_lines("ids", lines)]
    memory = PeakMemory()
    programs.run("`lockstep translate`", programs.binary, "translate", *flags, *NLLB.lengths.split(), memory=memory)
    outcome.say(f"{NLLB_SENTENCES} sentences took {memory.mebibytes:,.0f} MiB, with {weights:,.0f} MiB of weights.")
    return [Finding("memory over the weights' bytes", memory.mebibytes / weights, most=1.5)]
