"""Hold `lockstep serve` to `lockstep translate` and to a real client, and watch its memory. Prints one JSON object."""

from __future__ import annotations

import argparse
import asyncio
import json
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from libretranslatepy import LibreTranslateAPI

CLIENTS = 64
LONE_REQUESTS = 200
LEAST_SPEED_RATIO, MOST_EXTRA_MILLISECONDS, MOST_GROWTH = 0.8, 5.0, 1.1
LANGUAGES = ["--source-lang", "en", "--target-lang", "de"]
TINY_MODEL = Path(__file__).parent.parent / "golden/pretrained/marian/model"


@contextmanager
def serving(binary: Path, flags: list[str]) -> Iterator[tuple[int, int]]:
    """Yields the server's process id and port."""
    with subprocess.Popen([binary, "serve", "--port", "0", *flags], stderr=subprocess.PIPE, text=True) as server:
        assert server.stderr
        try:
            yield server.pid, int(next(line for line in server.stderr if "listening on" in line).rsplit(":", 1)[1])
        finally:
            server.terminate()


def request(text: str) -> bytes:
    return post(json.dumps({"q": text, "source": "en", "target": "de"}).encode())


def post(body: bytes) -> bytes:
    return (
        b"POST /translate HTTP/1.1\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n" % len(body) + body
    )


async def send_all(port: int, requests: list[bytes], clients: int) -> list[tuple[int, bytes]]:
    """Each client keeps its connection while the server does, and sends when it has its last answer."""
    answers = [(0, b"")] * len(requests)
    queue = iter(enumerate(requests))

    async def client() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        for index, message in queue:
            writer.write(message)
            head = (await reader.readuntil(b"\r\n\r\n")).lower()
            body = await reader.readexactly(int(head.split(b"content-length:")[1].split()[0]))
            answers[index] = (int(head.split()[1]), body)
            if answers[index][0] != 200:
                writer.close()
                reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.close()

    await asyncio.gather(*(client() for _ in range(clients)))
    return answers


def compare_speed(binary: Path, flags: list[str], source: Path, port: int) -> tuple[float, float, int]:
    """Sentences a second of `translate`, less its start, and of the server; and the lines on which they differ."""

    def translate(file: Path) -> tuple[float, list[str]]:
        started = time.perf_counter()
        command = [str(binary), "translate", "--split-sentences", "--input", str(file), *flags]
        lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split("\n")[:-1]
        return time.perf_counter() - started, lines

    (start, _), (seconds, expected) = translate(Path("/dev/null")), translate(source)
    requests = [request(line) for line in source.read_text(encoding="utf-8").split("\n")[:-1]]
    started = time.perf_counter()
    answers = asyncio.run(send_all(port, requests, CLIENTS))
    served = time.perf_counter() - started
    different = sum(json.loads(body).get("translatedText") != line for (_, body), line in zip(answers, expected))
    return len(expected) / (seconds - start), len(expected) / served, different


def compare_latency(binary: Path, flags: list[str], lines: list[str], port: int) -> tuple[float, float, int]:
    """Median milliseconds through a pipe to `translate`, whose engine runs in its own process, and the median by which
    the real client takes longer; and the lines on which they differ."""
    client = LibreTranslateAPI(f"http://127.0.0.1:{port}")
    assert [language["code"] for language in client.languages()] == ["en", "de"]
    command = [str(binary), "translate", "--split-sentences", *flags]
    direct, extra, different = [], [], 0
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1) as pipe:
        assert pipe.stdin and pipe.stdout
        for line in lines:
            started = time.perf_counter()
            print(line, file=pipe.stdin)
            expected = pipe.stdout.readline()
            middle = time.perf_counter()
            different += client.translate(line, "en", "de") + "\n" != expected
            direct.append(middle - started)
            extra.append(time.perf_counter() - middle - direct[-1])
    return 1000 * statistics.median(direct), 1000 * statistics.median(extra), different


def resident_mebibytes(process: int) -> float:
    """With its children's."""
    own = int(Path(f"/proc/{process}/status").read_text().split("VmRSS:")[1].split()[0]) / 1024
    children = Path(f"/proc/{process}/task/{process}/children").read_text().split()
    return own + sum(resident_mebibytes(int(child)) for child in children)


async def endure(process: int, port: int, lines: list[str], count: int) -> tuple[list[float], Counter[int]]:
    """The memory after each tenth of the requests. One in ten is bad, and slow clients stay until they are cut off."""
    bad = [post(b'{"q": '), post(b"[" * 5000), post(b" " * 300_000), request("dog " * 3000), b"NONSENSE\0\r\n\r\n"]
    memory, statuses, slow = [], Counter[int](), []
    for tenth in range(10):
        for length in range(0, 90, 3):
            slow.append((await asyncio.open_connection("127.0.0.1", port))[1])
            slow[-1].write(request(lines[0])[:length])
        numbers = range(tenth * count // 10, (tenth + 1) * count // 10)
        requests = [request(f"{lines[n % len(lines)]} {n}") if n % 10 else bad[n // 10 % len(bad)] for n in numbers]
        statuses.update(status for status, _ in await send_all(port, requests, CLIENTS))
        memory.append(round(resident_mebibytes(process), 1))
    return memory, statuses


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path)
    parser.add_argument("model", help="from English to German")
    parser.add_argument("source", type=Path)
    parser.add_argument("--threads", default="1", help="of the worker; the clients need a core too")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--requests", type=int, default=100_000, help="while memory is watched, with a tiny model")
    arguments = parser.parse_args()
    binary, lines = arguments.binary, arguments.source.read_text(encoding="utf-8").split("\n")[:-1]

    flags = ["--model", arguments.model, "--threads", arguments.threads, *LANGUAGES]
    with serving(binary, flags) as (_, port):
        rounds = [compare_speed(binary, flags, arguments.source, port) for _ in range(arguments.rounds)]
        direct, extra, different = compare_latency(binary, flags, lines[:LONE_REQUESTS], port)
    tiny = ["--model", str(TINY_MODEL), "--threads", "1", "--max-decode-length", "4", "--source-lang", "en"]
    with serving(binary, tiny) as (process, port):
        memory, statuses = asyncio.run(endure(process, port, lines, arguments.requests))

    ratio = statistics.median(served / alone for alone, served, _ in rounds)
    different += sum(count for *_, count in rounds)
    report = {
        "sentences_per_second": [
            {"translate": round(alone, 1), "serve": round(served, 1)} for alone, served, _ in rounds
        ],
        "speed_ratio": round(ratio, 3),
        "different_lines": different,
        "lone_milliseconds": round(direct, 2),
        "lone_extra_milliseconds": round(extra, 2),
        "mebibytes": memory,
        "statuses": statuses,
    }
    print(json.dumps(report))
    is_flat = memory[-1] <= MOST_GROWTH * memory[1]
    return int(different > 0 or ratio < LEAST_SPEED_RATIO or extra > MOST_EXTRA_MILLISECONDS or not is_flat)


if __name__ == "__main__":
    sys.exit(main())
