"""`classifier serve`, as a process on loopback."""

import asyncio
import base64
import concurrent.futures
import gzip
import http.client
import io
import json
import signal
import socket
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import uvicorn
from PIL import Image

import classifier
import support
from browsing import FAILED_REQUEST, assert_usable, browser
from classifier import cli
from classifier.serving.server import app, batcher
from classifier.serving.server.hosts import Hosts
from processes import Forked

COMMAND = Path(sys.executable).with_name("classifier")


def ask(port, body, path="/predict", **headers):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    connection.request(
        "GET" if body is None else "POST",
        path,
        body,
        {k.replace("_", "-"): x for k, x in headers.items()},
    )
    response = connection.getresponse()
    return response.status, json.loads(response.read())


def ask_with_form(port, files):
    head = '--x\r\nContent-Disposition: form-data; name="f"; filename="{}"\r\n\r\n'
    body = b"".join(head.format(name).encode() + data + b"\r\n" for name, data in files) + b"--x--"
    return ask(port, body, content_type="multipart/form-data; boundary=x")


def test_requests_are_batched_and_a_failure_or_a_full_queue_hurts_no_other():
    sizes, release = [], threading.Event()

    def work(files):
        release.wait()
        sizes.append(len(files))
        return [{"value": 1 / len(file)} for file in files]

    async def clients():
        one = batcher.Batcher()
        asked = [
            asyncio.create_task(one.results(work, [b"x" * n])) for n in [1] * 239 + [2] * 16 + [0]
        ]
        await asyncio.sleep(0)
        with pytest.raises(batcher.ServerBusy):
            await one.results(work, [b"x"] * 17)
        release.set()
        return [found for (found,) in await asyncio.gather(*asked)]

    *good, bad = asyncio.run(clients())
    assert good == [{"value": 1}] * 239 + [{"value": 0.5}] * 16
    assert isinstance(bad["failure"], ZeroDivisionError)
    assert sizes[:16] == [16] * 16


def test_a_port_in_use_is_refused(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert cli.execute(cli.parse(["serve", "run", f"--port={taken.getsockname()[1]}"])) == 2
    assert "--port" in capsys.readouterr().err


@pytest.mark.slow
def test_it_answers_as_predict_refuses_by_name_and_finishes_on_sigterm(decided):
    export, paths = decided[1] / "run/export", sorted(decided[1].glob("photos/test/*/*"))
    process = Forked(
        [sys.executable, COMMAND, "serve", export, "--port=0", "--allowed_host=proxy.example"]
    )
    try:
        expected, files = (
            classifier.Predictor(export).predict(paths),
            [p.read_bytes() for p in paths],
        )
        while not (address := process.communicate(0.05)[0].strip()):
            assert process.poll() is None, process.communicate(1)
        assert (
            address.startswith("http://127.0.0.1:")
            and "no authentication" in process.communicate(0)[1]
        )
        check_routes(port := int(address.rpartition(":")[2]), files, expected)
        check_limits(port, files)
        check_tf_servings_api(port, files, export)
        check_other_sites(port, files)
        with browser(address, tolerated=[FAILED_REQUEST]) as tab:
            check_page(tab, files, expected)
            late = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
            late.request("POST", "/predict", files[0][:9], {"Content-Length": len(files[0])})
            assert ask(port, None, "/health")[0] == 200
            process.send_signal(signal.SIGTERM)
            time.sleep(0.5)
            late.send(files[0][9:])
            assert json.load(late.getresponse())[0]["class_name"] == expected[0]["class_name"]
            assert support.finish(process)[0] == 0
            check_page_without_a_server(tab, files[0])
    finally:
        process.kill()


def upload(name, data):
    return {"name": name, "mimeType": "image/png", "buffer": data}


def check_page(tab, files, expected):
    decisions = [answer["decision"] for answer in expected]
    accepted, refused = decisions.index("accepted"), decisions.index("unfamiliar")
    names = ["<i>x.png", '"=1+1' + "W" * 90, "text.png"]
    tab.route("**/predict*", lambda route: route.abort(), times=1)
    with tab.expect_file_chooser() as choosing:
        tab.wait_for_selector("input:focus", state="attached")
        tab.keyboard.press("Space")
    choosing.value.set_files(list(map(upload, names, [files[accepted], files[refused], b"text"])))
    tab.wait_for_selector("[data-state=failed]")
    tab.keyboard.press("Tab")  # The first photo's request was lost, so it is sent again.
    tab.keyboard.press("Enter")
    tab.wait_for_selector("[data-state=answered] img")
    assert not tab.is_visible("#server-down")
    answer, refusal, failure = tab.locator("#answers figure").all_inner_texts()
    assert answer.startswith(expected[accepted]["class_name"])
    assert refusal.startswith("No answer: this photo is unfamiliar") and "%" not in refusal
    assert failure.startswith("This file could not be classified")
    assert tab.locator("#answers .name").all_inner_texts() == names
    assert_usable(tab)

    tab.reload()
    unsure = {"decision": "unsure", "class_name": "<b>", "text": "<b> 98.4%"}
    tab.route("**/predict*", lambda route: route.fulfill(json=[unsure]), times=1)
    tab.set_input_files("input", upload("x.png", files[0]))
    refusal = tab.inner_text("[data-state=refused]")
    assert refusal.startswith("No answer: the model is not sure") and "guess is <b>," in refusal


def check_page_without_a_server(tab, file):
    tab.set_input_files("input", upload("late.png", file))
    tab.wait_for_selector("[data-state=unsent] img")
    tab.click("#retry")
    tab.wait_for_selector("[data-state=unsent] img")
    assert tab.inner_text("#server-down").startswith("The server is not answering.")
    assert_usable(tab)


def check_routes(port, files, expected):
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        answers = list(
            pool.map(lambda body: ask(port, body), [x for f in files for x in (f, f[:40])])
        )
    assert {status for status, _ in answers[1::2]} == {400}
    for (status, (found,)), own in zip(answers[::2], expected, strict=True):
        assert status == 200 and found.keys() == own.keys()
        assert found["probability"] == pytest.approx(own["probability"], abs=1e-5)
    _, found = ask_with_form(port, [("a.jpg", files[0]), ("../b.jpg", files[-1])])
    assert [(x["path"], x["class_name"]) for x in found] == [
        ("a.jpg", expected[0]["class_name"]),
        ("../b.jpg", expected[-1]["class_name"]),
    ]
    assert ask_with_form(port, [("a.jpg", files[0]), ("b.jpg", b"?")]) == (
        400,
        {"error": "b.jpg: is not an image"},
    )
    route, image = "/v1/models/any:predict", {"b64": base64.b64encode(files[-1]).decode()}
    (row,) = ask(port, json.dumps({"instances": [image]}), route)[1]["predictions"]
    assert (row["class_name"], row["decision"]) == (
        expected[-1]["class_name"],
        expected[-1]["decision"],
    )
    pixels = {
        "signature_name": "serve_pixels",
        "inputs": [np.asarray(Image.open(io.BytesIO(files[-1]))).tolist()],
    }
    assert ask(port, json.dumps(pixels), route)[1]["outputs"]["probabilities"] == [
        pytest.approx(row["probabilities"], abs=1e-5)
    ]
    floats = json.dumps(pixels | {"inputs": [[[[0.5, 0.2, 0.3]]]]})
    for body in (floats, "[", '{"instances": ["photo.jpg"]}', '{"instances": []}'):
        assert ask(port, body, route)[0] == 400


def check_limits(port, files):
    Image.new("1", (9000, 9000)).save(huge := io.BytesIO(), "PNG")
    assert ask(port, huge.getvalue())[0] == 413
    assert ask(port, b"", content_length=str(2**30))[0] == 413
    assert ask_with_form(port, [("a", files[0])] * 65)[0] == 413
    assert ask(port, files[0], "/predict?top_k=0")[0] == 400
    assert ask(port, files[0], "/predict?topk=2")[0] == 400
    waiting = [http.client.HTTPConnection("127.0.0.1", port) for _ in range(64)]
    for connection in waiting:
        connection.request("POST", "/predict", b"", {"Content-Length": 9})
    assert ask(port, None, "/health")[0] == 200 and ask(port, files[0])[0] == 503
    for connection in waiting:
        connection.close()


def check_tf_servings_api(port, files, export):
    body = json.dumps({"instances": [{"b64": base64.b64encode(files[0]).decode()}]}).encode()
    plain = ask(port, body, "/v1/models/m:predict")
    packed = ask(
        port, gzip.compress(body), "/v1/models/m/versions/1:predict", content_encoding="gzip"
    )
    assert plain == packed and plain[0] == 200
    assert ask(port, body, content_encoding="gzip")[0] == 400
    assert ask(port, gzip.compress(bytes(2**25 + 1)), content_encoding="gzip")[0] == 413
    assert ask(port, body, "/v1/models/m/versions/2:predict")[0] == 404
    for ending, status in {
        "": 200,
        "/versions/1": 200,
        "/versions/2": 404,
        "/labels/x": 404,
    }.items():
        assert ask(port, None, f"/v1/models/m{ending}")[0] == status
        assert ask(port, None, f"/v1/models/m{ending}/metadata")[0] == status
    described = ask(port, None, "/v1/models/m/metadata")[1]["metadata"]["signature_def"]
    for name, signature in tf.saved_model.load(str(export)).signatures.items():
        sides = (signature.structured_input_signature[1], signature.structured_outputs)
        for side, specs in zip(("inputs", "outputs"), sides, strict=True):
            found = described["signature_def"][name][side]
            assert {
                key: (x["dtype"], len(x["tensor_shape"]["dim"])) for key, x in found.items()
            } == {
                key: (f"DT_{x.dtype.name.upper().replace('FLOAT32', 'FLOAT')}", x.shape.rank)
                for key, x in specs.items()
            }


def check_other_sites(port, files):
    own = f"localhost:{port}"
    for status, headers in [
        (200, {"host": own, "origin": f"http://{own}"}),
        (200, {"host": f"[::1]:{port}"}),
        (200, {"host": "Proxy.example:443", "origin": "https://proxy.example"}),
        (200, {"origin": "https://proxy.example"}),
        (403, {"host": f"other.example:{port}", "origin": f"http://other.example:{port}"}),
        (403, {"host": "localhost.other.example"}),
        (403, {"origin": "https://other.example"}),
        (403, {"host": own, "origin": "http://localhost:1"}),
        (403, {"origin": "null"}),
    ]:
        assert (
            ask(port, files[0], **headers)[0] == ask(port, None, "/health", **headers)[0] == status
        )
    for origin, may_read in (("https://proxy.example", True), ("https://other.example", False)):
        preflight = {"origin": origin, "access-control-request-method": "POST"}
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
        connection.request("OPTIONS", "/predict", headers=preflight)
        allowed = connection.getresponse().getheader("access-control-allow-origin")
        assert allowed == (origin if may_read else None)


def test_on_a_network_any_host_is_answered_until_some_are_named():
    named = {"host": "models.example:8501"}
    assert not Hosts("0.0.0.0", [], "0.0.0.0").refusal(named)
    assert Hosts("0.0.0.0", [], "0.0.0.0").refusal(named | {"origin": "https://other.example"})
    assert Hosts("0.0.0.0", ["proxy.example"], "0.0.0.0").refusal(named)


@pytest.mark.slow
def test_a_failure_of_the_model_is_a_logged_500_and_the_server_goes_on(trained, capsys):
    predictor, photo = classifier.Predictor(trained / "export"), next(trained.parent.rglob("0.jpg"))
    outputs = predictor.model.answer

    def fail_on_the_photo(files):
        if photo.read_bytes() in files:
            raise tf.errors.InvalidArgumentError(None, None, "a layer's assertion")
        return outputs(files)

    predictor.model.answer = fail_on_the_photo
    routes = app.make_app(predictor, "", Hosts("127.0.0.1", [], ""), 1)
    server = uvicorn.Server(uvicorn.Config(routes, log_config=None, lifespan="off"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := threading.Thread(target=server.run, args=[[listener]])).start()
        try:
            port = listener.getsockname()[1]
            assert ask(port, photo.read_bytes())[0] == 500
            assert ask(port, photo.with_name("2.jpg").read_bytes())[0] == 200
        finally:
            server.should_exit = True
            thread.join()
    assert "a layer's assertion" in capsys.readouterr().err
