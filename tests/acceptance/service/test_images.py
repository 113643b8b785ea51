"""Images through the commands, as a user runs them."""

import json
import signal

import numpy as np

from haloq.api.wire.bodies import CHAT_URL
from support.service import read_jsonl, wait_until, write_jsonl
from support.vision import asking, file_bytes, noise_image, real_vision_headers, tiny_vision


def image_line(name, *parts):
    return {"custom_id": name, "url": CHAT_URL, "body": asking(*parts, max_tokens=3, reasoning_effort="none")}


def errors(lines):
    return {line["custom_id"]: line["response"]["body"].get("error", {}).get("code") for line in lines}


def test_a_bad_image_fails_its_line_alone_and_so_does_any_image_without_vision(haloq, tmp_path):
    model, vision = tiny_vision("deepseek41")
    photo = noise_image(0, 400, 300)
    lines = [
        image_line("first", photo, "What is it?"),
        image_line("cut short", file_bytes(photo, "JPEG")[:-3000]),
        image_line("no image", b"plain text"),
        image_line("second", photo, "Where is it?"),
        image_line("phone", file_bytes(photo, "HEIF")),
        image_line("text", "Hello"),
    ]
    source, output = write_jsonl(tmp_path / "in.jsonl", lines), tmp_path / "out.jsonl"
    arguments = ["run", source, "--model", model, "--output", output, "--threads", 1]
    haloq(*arguments, status=1)
    assert list(errors(read_jsonl(output)).values()) == ["unsupported_parameter"] * 5 + [None]

    haloq(*arguments, "--vision", vision, status=1)
    failed = {name: code for name, code in errors(read_jsonl(output)).items() if code}
    assert failed == {"cut short": "invalid_image", "no image": "invalid_image"}


def test_a_worker_without_vision_leaves_images_to_one_that_has_it(haloq, redis_server, client):
    model, vision = tiny_vision("deepseek41")
    haloq.worker(redis_server.url, model)
    seeing = haloq.worker(redis_server.url, model, "--vision", vision)
    wait_until(lambda: sorted(worker.vision for worker in client.workers()) == [False, True])
    seeing.process.send_signal(signal.SIGSTOP)
    batch = client.submit([image_line("photo", noise_image(0, 60, 40)), image_line("text", "Hello")])
    wait_until(lambda: client.status(batch.id).counts.done)
    assert [result.custom_id for result in client.results(batch.id)] == ["text"]
    seeing.process.send_signal(signal.SIGCONT)
    assert client.wait(batch.id, timeout_seconds=120).counts.succeeded == 2


def test_logits_and_plan_take_vision(haloq, tmp_path):
    model, vision = tiny_vision("deepseek41")
    rows = []
    for seed in range(2):
        (tmp_path / "request.json").write_text(json.dumps(image_line("a", noise_image(seed, 131, 97))))
        output = tmp_path / "logits.npy"
        haloq("logits", tmp_path / "request.json", "--model", model, "--vision", vision, "--output", output)
        rows.append(np.load(output))
    # The opening, the user's marker and the image's start are the same. 16 more of the image follow.
    assert (rows[0] != rows[1]).any(axis=1).tolist() == [False] * 3 + [True] * (16 + 2)

    model, vision = real_vision_headers()
    assert "takes an image encoder" in haloq("plan", "--model", model, "--vision", model, status=2).stderr
    plan = json.loads(
        haloq("plan", "--model", model, "--vision", vision, "--memory", "121GiB", "--json").stdout
    )
    assert plan["items"]["vision"] > 926 * 2**20
