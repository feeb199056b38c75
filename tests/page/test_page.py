"""The page at `/`, in a real browser."""

import os
import re
import subprocess
import sys
from urllib.parse import quote

import pytest
from playwright.sync_api import expect

from tests.http_frontend.models import SCRIPTED, write_repository
from tests.repository.harness import TENSORS, pipeline
from tests.support.repository import gives, parameter, takes, write_model
from tests.support.waiting import TIMEOUT

MARKUP = "<img src=x onerror=alert(1)> '$(x)\" #?%"
SLOW = """
import time
def execute(requests):
    time.sleep(0.1)
    for request in requests:
        request.respond({"OUT": request.inputs["IN"]})
"""
# Sends one response, and the next when the file "open" appears.
DRIP = """
import time
def execute(requests):
    for request in requests:
        request.send({"OUT": request.inputs["IN"] + 10})
        while not (instance.model.directory / "open").exists() and not request.cancelled:
            time.sleep(0.01)
        request.respond({"OUT": request.inputs["IN"] + 20})
"""


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = write_repository(tmp_path_factory.mktemp("models"))
    (folder / "gated/1/open").touch()
    write_model(folder, MARKUP, SCRIPTED, *TENSORS)
    write_model(
        folder, "broken", SCRIPTED, *TENSORS, files={"script.py": f"raise OSError({MARKUP!r})"}
    )
    write_model(folder, "quick", SCRIPTED, *TENSORS)
    write_model(folder, "slow", SCRIPTED, *TENSORS, files={"script.py": SLOW})
    pipeline(folder, "chain", "quick", "slow")
    streams = "model_transaction_policy { decoupled: true }"
    write_model(folder, "drip", SCRIPTED, streams, *TENSORS, files={"script.py": DRIP})
    write_model(folder, "session", SCRIPTED, "sequence_batching {}", *TENSORS)
    write_model(folder, "wide", SCRIPTED, takes("IN", "INT64", [1]), gives("OUT", "INT64", [1]))
    image = takes("IN", "FP32", [3, -1, -1]), gives("OUT", "FP32", [3, -1, -1])
    write_model(folder, "image", SCRIPTED, "max_batch_size: 2", *image)
    traffic = parameter("tritoncore.traffic", "1:50,2:50")
    write_model(folder, "canary", SCRIPTED, traffic, *TENSORS, versions=(1, 2))
    (folder / "canary/2/script.py").write_text("def execute(requests): raise OSError('bad')")
    return folder


def start(launch, models, *flags):
    return launch(models, "--exit-on-error=false", "--strict-readiness=false", *flags)


@pytest.fixture(scope="module")
def server(launch_for_module, models):
    return start(launch_for_module, models)


@pytest.fixture(scope="module")
def locked(launch_for_module, models, tmp_path_factory):
    keys = tmp_path_factory.mktemp("keys") / "keys"
    keys.write_text("sesame")
    restriction = "--http-restricted-api=inference:user-key=second"
    return start(launch_for_module, models, f"--api-key-file={keys}", restriction)


def send(page):
    page.get_by_role("button", name="Send").click()
    return page.get_by_label("Answer")


def test_names_and_errors_stay_text_and_a_keyboard_is_enough(visit, server):
    page = visit(server)
    expect(page.locator("tbody tr").first).to_contain_text("broken")
    expect(page.locator("tbody tr").first).to_contain_text(MARKUP)
    expect(page.get_by_label("Devices")).to_contain_text(re.compile(r"CPU.*%.*GiB"))
    assert page.locator("main img").count() == 0
    page.get_by_label("Filter models").focus()
    page.keyboard.type("onerror")
    page.keyboard.press("Tab")
    with page.expect_response("**/v2/status"):
        pass
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", level=1)).to_have_text(MARKUP)
    page.get_by_label("Shape of IN").press("Enter")
    expect(page.get_by_label("Answer")).to_have_text("OUT INT32 [1] 1")


def test_the_form_sends_values_exactly_and_shows_refusals(visit, server):
    page = visit(server, "#/models/wide")
    page.get_by_label("Values of IN").fill("9007199254740993")
    expect(send(page)).to_contain_text("9007199254740993")
    page.get_by_label("Values of IN").fill("1.5")
    expect(send(page)).to_contain_text("input 'IN'")
    page.goto(page.url.replace("wide", "image"))
    expect(page.get_by_label("Shape of IN")).to_have_value("1, 3, 64, 64")
    expect(send(page)).to_contain_text("and 12,088 more")


def test_the_form_sends_a_file(visit, server):
    page = visit(server, "#/models/text")
    file = {"name": "a.json", "mimeType": "application/json", "buffer": b'{"from": "a file"}'}
    page.get_by_label("Or a file").set_input_files(file)
    expect(send(page)).to_contain_text('{"from": "a file"}')


def test_a_stream_is_shown_as_it_arrives(visit, server, models):
    answer = send(visit(server, "#/models/drip"))
    expect(answer).to_have_text('{"OUT":11}')
    (models / "drip/1/open").touch()
    expect(answer).to_have_text('{"OUT":11} {"OUT":21}')


def test_an_ensembles_slow_step_is_marked_and_explained(visit, server):
    page = visit(server, "#/models/chain")
    expect(send(page)).to_contain_text("OUT")
    expect(page.locator(".graph .slowest")).to_have_attribute("href", "#/models/slow")
    expect(page.get_by_label("Where the time goes")).to_contain_text("slowest step is 'slow'")
    expect(page.locator(".tile", has_text="Mean latency")).to_contain_text(re.compile(r"peak .*s"))


def test_a_canarys_versions_are_compared(visit, server):
    page = visit(server, "#/models/canary")
    rows = page.get_by_label("Versions").locator("tbody tr")
    expect(rows).to_have_count(2)
    for _ in range(10):
        server.request("POST", "/v2/models/canary/generate", json={"IN": 1})
    expect(rows.locator("td:nth-child(4)")).to_have_text(["50%", "50%"])
    expect(rows.locator("td:nth-child(6)")).to_have_text(["0%", "100%"])
    expect(rows.locator("td:nth-child(7)")).to_have_text([re.compile(r"\d .?s"), "–"])  # noqa: RUF001


def test_it_asks_for_each_key_that_the_server_wants(visit, locked):
    def give(key):
        page.locator("#key").fill(key)
        page.keyboard.press("Enter")

    page = visit(locked, "#/models/quick")
    expect(page.get_by_role("dialog")).to_contain_text("API key")
    give("wrong")
    expect(page.get_by_role("dialog")).to_contain_text("refused")
    give("sesame")
    answer = send(page)
    expect(page.get_by_role("dialog")).to_contain_text("user-key")
    give("second")
    expect(answer).to_contain_text("OUT")
    assert "sesame" not in page.content()


@pytest.mark.parametrize("name", ["text", "image", "talker", "session", "mirror", MARKUP])
def test_the_code_to_copy_works(locked, name):
    path = f"/v2/models/{quote(name, safe='')}/sample"
    sample = locked.request("GET", path, headers={"Authorization": "Bearer sesame"}).json()[
        "sample"
    ]
    variables = os.environ | {"API_KEY": "sesame", "RESTRICTED_KEY": "second"}
    for command in (["sh", "-c", sample["curl"]], [sys.executable, "-c", sample["python"]]):
        assert b"model_version" in subprocess.check_output(command, env=variables, timeout=TIMEOUT)


@pytest.mark.parametrize("view", ["", "#/models/chain", "#/models/canary"])
def test_it_fits_a_phone_in_the_dark(visit, server, view):
    page = visit(server, view, viewport={"width": 360, "height": 740}, color_scheme="dark")
    expect(page.locator("main table").last).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    expect(page.locator("body")).to_have_css("background-color", "rgb(14, 19, 23)")


def test_of_a_thousand_models_it_draws_a_hundred(visit, launch, tmp_path):
    for number in range(1000):
        write_model(tmp_path, f"m{number:03}", SCRIPTED, *TENSORS)
    page = visit(launch(tmp_path, "--model-control-mode=explicit", "--load-model=m999"))
    expect(page.locator("main")).to_contain_text("100 of 1,000")
    page.get_by_label("Filter models").fill("ready")
    expect(page.locator("tbody tr a")).to_have_text(["m999"])


def test_a_flag_turns_it_off(launch, tmp_path):
    server = launch(tmp_path, "--allow-http-page=false")
    paths = "/", "/page/app.js", "/v2/status", "/openapi.json"
    assert [server.request("GET", path).status_code for path in paths] == [404, 404, 404, 200]
