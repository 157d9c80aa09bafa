"""Many HTTP clients at once, some of which behave badly. They are plain sockets, so that they take little time.

As a program it reads a list of calls as JSON, and prints the seconds and an answer for each.
"""

import asyncio
import json
import random
import sys
import time

CLIENTS = 64
MANNERS = {"whole": 42, "stream": 42, "slow stream": 4, "hang-up": 4, "early hang-up": 4, "malformed": 4}  # per cent
ANSWERED = ("whole", "stream", "slow stream")
_HEAD = "POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
_SLOW_READ = 0.05  # seconds before each chunk


def manners(count: int) -> list[str]:
    return random.Random(0).choices(list(MANNERS), list(MANNERS.values()), k=count)


async def _call(reader, writer, manner: str, body: dict) -> str | int | None:
    """The reply's text, or the status of a refusal, or None after a hang-up."""
    data = json.dumps(body | {"stream": manner not in ("whole", "early hang-up")}).encode()
    data = data[: len(data) // 2] if manner == "malformed" else data
    writer.write(f"{_HEAD}Content-Length: {len(data)}\r\n\r\n".encode() + data)
    if manner == "early hang-up":
        return None
    head = await reader.readuntil(b"\r\n\r\n")
    if length := head.lower().partition(b"content-length:")[2].split(b"\r")[0]:
        answer = json.loads(await reader.readexactly(int(length)))
        return answer["choices"][0]["message"]["content"] if "choices" in answer else int(head.split()[1])
    events = []
    while size := int(await reader.readline(), 16):
        events.append((await reader.readexactly(size + 2))[:-2])
        if manner == "hang-up":
            return None
        if manner == "slow stream":
            await asyncio.sleep(_SLOW_READ)
    await reader.readline()
    *chunks, last = (event.removeprefix(b"data: ") for event in b"".join(events).split(b"\n\n")[:-1])
    assert last == b"[DONE]"
    return "".join(json.loads(chunk)["choices"][0]["delta"].get("content", "") for chunk in chunks)


async def run(port: int, calls: list[tuple[str, dict]]) -> list:
    waiting, answers = iter(enumerate(calls)), [None] * len(calls)

    async def client() -> None:
        connection = await asyncio.open_connection("127.0.0.1", port)
        for at, (manner, body) in waiting:
            answers[at] = await _call(*connection, manner, body)
            if answers[at] is None:
                connection[1].close()
                connection = await asyncio.open_connection("127.0.0.1", port)
        connection[1].close()

    await asyncio.gather(*(client() for _ in range(CLIENTS)))
    return answers


def expected(calls: list[tuple[str, dict]], texts: list[str]) -> list:
    """The right answers, given the texts of those calls that wait for one."""
    rest = iter(texts)
    return [next(rest) if manner in ANSWERED else 400 if manner == "malformed" else None for manner, _ in calls]


if __name__ == "__main__":
    given, started = json.load(sys.stdin), time.perf_counter()
    results = asyncio.run(run(int(sys.argv[1]), given))
    json.dump([time.perf_counter() - started, results], sys.stdout)
