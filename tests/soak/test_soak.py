"""Ten minutes of 64 clients on three protocols, with random disconnects and a replica killed every minute.
Along the way it is scaled up and down, and another checkpoint is rolled out.

Run with `make soak`. SOAK_SECONDS shortens it.
"""

import asyncio
import json
import os
import random
import time
from collections import Counter

import httpx

from tests.support import cluster as clusters
from tests.support.demo import WEATHER
from tests.support.serving import eventually
from tests.support.traffic import renumbered_demo

SECONDS = int(os.environ.get("SOAK_SECONDS", 600))
CLIENTS = 64
KILL_EVERY_S = 60
CITIES = ["Cork", "Lisbon", "Bergen", "Tallinn", "Valletta", "Gdansk", "Split", "Porto"]
PROMPTS = ["How do you write?", "Hello", *(f"Repeat: to {city} by sea" for city in CITIES)]
PROMPTS += [f"What is the weather in {city}?" for city in CITIES]
SETTINGS = {
    "model": "easel-demo",
    "min_replicas": 2,
    "max_ingress_replicas": 1,
    "prefix_cache_gb": 0.02,
    "store_max_mb": 4,
}
PATHS = ["/v1/chat/completions", "/v1/messages", "/v1/responses"]


def body_for(path, prompt):
    tools = [
        [{"type": "function", "function": WEATHER}],
        [WEATHER | {"input_schema": WEATHER["parameters"]}],
        [{"type": "function", **WEATHER}],
    ]
    body = {
        "messages": [{"role": "user", "content": prompt}],
        "input": prompt,
        "max_tokens": 300,
        "seed": 0,
        "stream": True,
    }
    return body | ({"tools": tools[PATHS.index(path)]} if "weather" in prompt else {})


def digest(frames):
    """What was said, the tokens that it was counted as, and the resumes. No count means that the reply was cut."""
    said = ""
    timings = {}
    for frame in frames:
        match frame:
            case {"choices": [{"delta": {"tool_calls": [{"function": {"arguments": text}}]} | {"content": text}}]}:
                said += text
            case {"delta": {"text": text} | {"partial_json": text} | str(text)}:
                said += text
        timings = frame.get("timings") or frame.get("response", {}).get("timings") or timings
    return (said, timings.get("predicted_n")), timings.get("resumes", 0)


async def ask(http, path, prompt, leave_after=None):
    frames = []
    async with http.stream("POST", path, json=body_for(path, prompt)) as response:
        response.raise_for_status()
        async for line in response.aiter_lines():
            frames += [json.loads(line[6:])] if line.startswith("data: {") else []
            if len(frames) == leave_after:
                return None
    return digest(frames)


async def soak(cluster, successor):
    counts = Counter()
    memory = []
    deadline = time.monotonic() + SECONDS
    limits = httpx.Limits(max_connections=CLIENTS)
    async with httpx.AsyncClient(base_url=cluster.url, timeout=180, trust_env=False, limits=limits) as http:
        expected = {(path, prompt): (await ask(http, path, prompt))[0] for path in PATHS for prompt in PROMPTS}
        assert all(said for said, _ in expected.values())
        assert all(tokens for _, tokens in expected.values())

        async def client(seed):
            chance = random.Random(seed)
            while time.monotonic() < deadline:
                question = chance.choice(PATHS), chance.choice(PROMPTS)
                try:
                    reply = await ask(
                        http, *question, leave_after=chance.randint(1, 3) if chance.random() < 0.15 else None
                    )
                except httpx.HTTPError as error:
                    counts[f"failed: {error!r}"] += 1
                    continue
                counts[
                    "left" if reply is None else "right" if reply[0] == expected[question] else f"wrong: {reply}"
                ] += 1
                counts["resumed"] += bool(reply and reply[1])

        def kill_one():
            eventually(lambda: len(cluster.replicas()) == 2, 240)
            lasting = [cluster.process_of(each) for name in ("Ingress", "Store") for each in cluster.replicas(name)]
            lasting += cluster.head.descendants("ProxyActor")
            survivor, *_, victim = sorted(
                map(cluster.process_of, cluster.replicas()), key=lambda each: each.create_time()
            )
            memory.append([sum(each.memory_info().rss for each in group) // 2**20 for group in (lasting, [survivor])])
            victim.kill()

        def operate():
            cluster.deploy(**SETTINGS | {"model": str(successor)})
            cluster.run("easel scale --min 3")
            eventually(lambda: len(cluster.replicas()) == 3, 240)
            cluster.run("easel scale --min 2 --max 2")
            eventually(lambda: len(cluster.replicas(state=None)) == 2, 240)

        async def operator():
            """The roll-out comes first, since it replaces the processes whose memory is watched."""
            await asyncio.to_thread(operate)
            while time.monotonic() + KILL_EVERY_S < deadline:
                await asyncio.to_thread(kill_one)
                counts["kills"] += 1
                await asyncio.sleep(KILL_EVERY_S)

        await asyncio.gather(operator(), *map(client, range(CLIENTS)))
    return counts, memory


def is_drained(cluster):
    alive = {replica["replica_id"] for name in ("Model", "Ingress") for replica in cluster.replicas(name)}
    samples = [(name, labels, value) for name, labels, value in cluster.metrics() if labels.get("replica") in alive]
    held = [
        value for name, labels, value in samples if name == "ray_easel_memory_bytes" and labels["use"] == "requests"
    ]
    slots = [
        value
        for name, _, value in samples
        if name in ("ray_easel_engine_requests", "ray_serve_replica_processing_queries")
    ]
    return held and slots and not any(held + slots)


def test_soak(tmp_path):
    with clusters.cluster() as cluster:
        cluster.deploy(**SETTINGS)
        counts, memory = asyncio.run(soak(cluster, renumbered_demo(tmp_path / "successor")))
        print(
            f"\n{dict(counts)}\nMiB at each kill (proxy, ingress and store; the replica that is never killed): {memory}"
        )
        eventually(lambda: is_drained(cluster))
    assert counts.keys() == {"right", "left", "resumed", "kills"}
    assert counts["resumed"] > 0
    for settled, last in zip(memory[len(memory) // 3], memory[-1], strict=True):
        assert last < 1.05 * settled
