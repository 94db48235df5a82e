"""What is compared with what, and the targets."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from gpu_check.outcome import Outcome, Problem, Verdict

from . import pretrained
from .matmuls import against_libraries
from .programs import BEAM_SIZE, Programs, Training
from .race import Finding, Setup, race

TOKENS = "target tokens"
SMALL = Training("small", "bf16", untimed_steps=2, timed_steps=3)
SMALL_FP32 = Training("small", "fp32", untimed_steps=2, timed_steps=2)
BASE = Training("base", "bf16", untimed_steps=1, timed_steps=1)
# Where lockstep meets only itself. It is at full speed from its second step.
ALONE = Training("small", "bf16", untimed_steps=1, timed_steps=2)
TIMED_SENTENCES = 400
OUR_BATCHES = (32, 128)
GROWTH = 10
# The time that a token of longer sentences may take.
LONG_SENTENCE_TIME = 1.15


def counted(count: int, one: str, many: str) -> str:
    return f"{count} {one if count == 1 else many}"


def native(programs: Programs, outcome: Outcome, work: Training) -> Training:
    """PyTorch's bf16 is very slow without instructions for it, which would flatter lockstep."""
    if work.dtype == "bf16" and ("bf16", 1) not in programs.peaks:
        outcome.say("No bf16 instructions were found, so **this is in fp32**.")
        return replace(work, dtype="fp32")
    return work


def lockstep(programs: Programs, work: Training, workers: int, threads: int, label: str = "", flags: str = "") -> Setup:
    name = f"lockstep {work.dtype}, {counted(workers, 'worker', 'workers')} of {counted(threads, 'thread', 'threads')}"
    measure = partial(programs.time_training, work, f"--workers {workers} --threads {threads} {flags}")
    return Setup(f"{name}, {label}" if label else name, measure, programs.peaks.get((work.dtype, workers * threads)))


def pytorch(programs: Programs, work: Training, processes: int, is_compiled: bool) -> Setup:
    threads = counted(programs.cores // processes, "thread", "threads")
    name = f"PyTorch {work.dtype}, {counted(processes, 'process', 'processes')} of {threads}"
    measure = partial(programs.time_pytorch, work, processes, is_compiled)
    peak = programs.peaks.get((work.dtype, programs.cores))
    return Setup(f"{name}, compiled" if is_compiled else name, measure, peak, is_optional=is_compiled)


def training(work: Training, speed: float, memory: float | None, programs: Programs, outcome: Outcome) -> list[Finding]:
    work = native(programs, outcome, work)
    # Compiling takes longer than all of a row's timed steps.
    compiles = (programs.is_thorough or work.param_set == "small") and not programs.is_toy
    counts = sorted({1, programs.cores})
    outcome.say(f"Training {work.param_set} on batches of {work.batch_size} tokens.")
    if not compiles:
        outcome.say("`torch.compile` was not tried; `--thorough` tries it.")
    our_setups = [lockstep(programs, work, workers, programs.cores // workers) for workers in counts]
    their_setups = [pytorch(programs, work, processes, False) for processes in counts]
    their_setups += [pytorch(programs, work, programs.cores, True)] if compiles else []
    ours, theirs = race(outcome, [our_setups, their_setups], programs.rounds, TOKENS)
    findings = [Finding(f"{work.dtype} speed over PyTorch's best", ours.speed / theirs.speed, least=speed)]
    if ours.mebibytes:
        findings.append(Finding("memory over PyTorch's", ours.mebibytes / theirs.mebibytes, most=memory))
    return findings


def decoding(dtype: str, programs: Programs, outcome: Outcome) -> list[Finding]:
    sentences = 8 if programs.is_toy else 1000 if programs.is_thorough else TIMED_SENTENCES
    outcome.say(f"Up to {sentences} test sentences from text to text, with a beam of {BEAM_SIZE} on one thread.")

    def lockstep_setups(dtype: str) -> list[Setup]:
        time = partial(programs.time_decoding, dtype, sentences=sentences)
        return [Setup(f"lockstep {dtype}, batches of {batch}", partial(time, batch)) for batch in OUR_BATCHES]

    compute_type = pretrained.COMPUTE_TYPES[dtype]
    time_theirs = partial(programs.time_ctranslate2, compute_type, sentences=sentences)
    sides = [lockstep_setups(dtype), pretrained.ctranslate2_setups(compute_type, time_theirs)]
    sides += [lockstep_setups("fp32")] if dtype == "int8" else []
    ours, theirs, *in_fp32 = race(outcome, sides, programs.rounds, "sentences")
    findings = [Finding("speed over CTranslate2's best", ours.speed / theirs.speed, least=1.5)]
    if not in_fp32:
        return findings
    findings.append(Finding("speed over fp32", ours.speed / in_fp32[0].speed, least=1.0))
    scored = sentences if programs.is_toy else None
    exact, rounded = (programs.evaluate(f"--dtype {each}", scored)["bleu"] for each in ("fp32", "int8"))
    outcome.say(f"lockstep's BLEU on the test set is {exact:.2f} in fp32 and {rounded:.2f} in int8.")
    return [*findings, Finding("BLEU lost in int8", exact - rounded, most=0.5)]


def avx2(programs: Programs, outcome: Outcome) -> list[Finding]:
    peak = programs.peaks.get(("avx2", programs.cores))
    if peak is None:
        raise Problem(Verdict.SKIPPED, "no AVX2 instructions were found")
    setup = lockstep(programs, replace(ALONE, dtype="fp32"), 1, programs.cores, "AVX2", "--cpu-instructions avx2")
    (ours,) = race(outcome, [[replace(setup, peak=peak)]], programs.rounds, TOKENS)
    return [Finding("share of the AVX2 peak", ours.speed * (ours.flops_each or 0) / peak)]


def workers(programs: Programs, outcome: Outcome) -> list[Finding]:
    if programs.cores < 2:
        raise Problem(Verdict.SKIPPED, "there is only one core")
    work = native(programs, outcome, ALONE)
    outcome.say(f"Training small with {work.batch_size} tokens for each worker.")
    sides = [[lockstep(programs, replace(work, batch_size=count * work.batch_size), count, 1)] for count in (1, 2)]
    one, two = race(outcome, sides, programs.rounds, TOKENS)
    return [Finding("speed of two workers over one", two.speed / one.speed, least=1.8)]


def quantize(programs: Programs, outcome: Outcome) -> list[Finding]:
    setup = partial(lockstep, programs, native(programs, outcome, ALONE), 1, programs.cores)
    plain, rounded = race(outcome, [[setup()], [setup("`--quantize 8`", "--quantize 8")]], programs.rounds, TOKENS)
    return [Finding("speed over plain training", rounded.speed / plain.speed, least=0.8)]


def growth(programs: Programs, outcome: Outcome) -> list[Finding]:
    work = native(programs, outcome, ALONE)
    works = {
        f"{work.batch_size} tokens": work,
        f"{GROWTH} times the batch": replace(work, batch_size=GROWTH * work.batch_size, timed_steps=1),
        f"sentences {GROWTH} times as long": replace(work, joined=GROWTH),
    }
    sides = [[lockstep(programs, each, 1, programs.cores, label)] for label, each in works.items()]
    setups = race(outcome, sides, programs.rounds if programs.is_thorough else min(programs.rounds, 2), TOKENS)
    table, usual, findings = outcome.table("work", "µs a token", "MFLOP a token"), setups[0], []
    for (label, each), setup in zip(works.items(), setups):
        assert setup.flops_each and usual.flops_each
        table.add(label, f"{1e6 / setup.speed:.1f}", f"{setup.flops_each / 1e6:.1f}")
        if setup is usual:
            continue
        of_a_token = setup.flops_each / usual.flops_each
        most = LONG_SENTENCE_TIME if each.joined > 1 else of_a_token
        findings.append(Finding(f"{label}: growth of the time a token", usual.speed / setup.speed, most=most))
        if usual.mebibytes:
            of_a_step = of_a_token * each.batch_size / work.batch_size
            findings.append(Finding(f"{label}: growth of memory", setup.mebibytes / usual.mebibytes, most=of_a_step))
    outcome.say("Memory may grow as the arithmetic of a step does.")
    return findings


@dataclass(frozen=True)
class Row:
    work: Callable[[Programs, Outcome], list[Finding]]
    needs_peers: bool


ROWS = {
    "small": Row(partial(training, SMALL, 2.5, 0.25), needs_peers=True),
    "base": Row(partial(training, BASE, 2.0, 0.5), needs_peers=True),
    "small-fp32": Row(partial(training, SMALL_FP32, 1.6, None), needs_peers=True),
    "base-fp32": Row(partial(training, replace(BASE, dtype="fp32"), 1.3, None), needs_peers=True),
    "small-matmuls": Row(partial(against_libraries, "small"), needs_peers=True),
    "base-matmuls": Row(partial(against_libraries, "base"), needs_peers=True),
    "decode-fp32": Row(partial(decoding, "fp32"), needs_peers=True),
    "decode-int8": Row(partial(decoding, "int8"), needs_peers=True),
    "avx2": Row(avx2, needs_peers=False),
    "workers": Row(workers, needs_peers=False),
    "quantize": Row(quantize, needs_peers=False),
    "growth": Row(growth, needs_peers=False),
    "tune-t5": Row(partial(pretrained.fine_tuning, pretrained.T5_SMALL), needs_peers=True),
    "tune-opus-mt": Row(partial(pretrained.fine_tuning, pretrained.OPUS_MT), needs_peers=True),
    "decode-t5": Row(partial(pretrained.decoding, pretrained.T5_SMALL), needs_peers=True),
    "decode-opus-mt": Row(partial(pretrained.decoding, pretrained.OPUS_MT), needs_peers=True),
    "memory-nllb": Row(pretrained.decoding_memory, needs_peers=True),
}
