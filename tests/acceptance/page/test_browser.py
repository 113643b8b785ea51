"""The web page in Chromium, on a box with a real worker."""

import functools
import re
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import openpyxl
import pytest
from playwright.sync_api import expect

from haloq.api.schedules.schedule import Schedule
from haloq.api.schedules.store import Schedules
from haloq.api.schedules.timetable import Timetable
from haloq.api.sources.questions import Asking, Question
from haloq.api.sources.recipe import Recipe
from haloq.api.sources.submission import create_batch, feed_batch
from support.documents import write_pdf
from support.page import MARKUP, PageRoutes, answered_table
from support.service import chat_lines, store_of, wait_until


def drop(tab, path):
    place = tab.locator(".drop").bounding_box()
    drag = {"items": [], "files": [str(path)], "dragOperationsMask": 1}
    session = tab.context.new_cdp_session(tab)
    for kind in ("dragEnter", "dragOver", "drop"):
        session.send(
            "Input.dispatchDragEvent", {"type": kind, "x": place["x"] + 9, "y": place["y"] + 9, "data": drag}
        )


def press(tab, name):
    tab.get_by_role("button", name=name).click()


def wait_for_status(tab, status):
    expect(tab.locator(".title .badge")).to_have_text(status)
    return tab.url.partition("?")[0].rpartition("/")[2]


def fits_the_screen(tab):
    return tab.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_files_become_a_sample_a_whole_run_and_a_workbook(tab, box, tmp_path):
    names = [*(f"orders/{n}.txt" for n in range(5)), "orders/old/<img src=x>.txt"]
    (tmp_path / "orders/old").mkdir(parents=True)
    for name in [*names, "orders/.DS_Store"]:
        (tmp_path / name).write_text(f"{name} is late.")
    write_pdf(tmp_path / "locked.pdf", "Lease", password="secret")
    tab.goto(box.url)
    tab.get_by_role("link", name="Ask about files").click()
    tab.get_by_role("textbox", name="Question").fill("What is the order's state?")
    press(tab, "Try a sample")
    expect(tab.get_by_text("Add a file first.")).to_be_visible()
    drop(tab, tmp_path / "orders")
    expect(tab.get_by_text("6 files")).to_be_visible()
    tab.locator("input[type=file]").set_input_files(tmp_path / "locked.pdf")
    press(tab, "Add a field")
    tab.keyboard.type("state")
    tab.get_by_label("Type").select_option("choice")
    tab.get_by_label("Choices").fill("early, late")
    expect(tab.get_by_text("7 files")).to_be_visible()
    tab.reload()
    press(tab, "Try a sample")
    sample_id = wait_for_status(tab, "completed")
    expect(tab.locator("tbody tr")).to_have_count(5)

    press(tab, "Run all")
    expect(tab.locator("tbody tr")).to_have_count(7)
    results = list(box.client.results(wait_for_status(tab, "completed")))
    assert [result.body for result in results[:5]] == [each.body for each in box.client.results(sample_id)]
    expect(tab.locator("tbody th")).to_have_text([*names, "locked.pdf"])
    assert tab.locator("main img").count() == 0

    press(tab, "Failed 1")
    expect(tab.locator("tbody tr")).to_have_text([re.compile(r"locked\.pdf.*encrypted")])
    with tab.expect_download() as download:
        press(tab, "Download workbook")
    download.value.save_as(tmp_path / "answers.xlsx")
    header, *rows = openpyxl.load_workbook(tmp_path / "answers.xlsx").active.values
    assert header[:3] == ("file", "state", "state.quote")
    assert [cells[0] for cells in rows] == [*names, "locked.pdf"]
    assert [cells[4] for cells in rows[:6]] == [
        pytest.approx(result.body["evidence"]["state"]["confidence"]) for result in results[:6]
    ]

    tab.once("dialog", lambda dialog: dialog.accept())
    press(tab, "Delete")
    expect(tab.get_by_role("heading", name="Overview")).to_be_visible()
    assert [batch.id for batch in box.client.batches() if batch.source == "web page"] == [sample_id]


def test_a_click_shows_a_quote_in_the_text_around_it_however_the_batch_came(tab, box, tmp_path):
    """The weights are random, so the schema allows one value."""
    quote = f"The total is 1,250.00 {MARKUP}"
    (tmp_path / "bill.txt").write_text(text := f"Order 🚢 {MARKUP}\n{quote}\nThank you.")
    questions = [Question("total", "What is owed?", {"const": 1250})]
    source = Recipe([str(tmp_path)], questions, Asking(evidence=True)).open()
    batch = create_batch(store_of(box.client), source)
    feed_batch(store_of(box.client), batch.id, source)
    tab.goto(f"{box.url}#/batches/{batch.id}")
    tab.locator("td").get_by_text("1250", exact=True).click()
    expect(tab.locator("aside mark")).to_have_text(quote)
    expect(tab.locator("aside blockquote")).to_have_text(text)
    assert tab.locator("main img").count() == 0


def test_the_overview_updates_itself_and_a_batch_is_cancelled_and_retried(tab, box, tmp_path):
    tab.goto(box.url)
    workers = tab.get_by_role("region", name="Workers")
    expect(workers).to_contain_text("memory is free")
    expect(tab.get_by_text("No schedules")).to_be_visible()
    tab.get_by_role("link", name="Ask about files").focus()
    box.client.pause()
    expect(workers.locator(".badge")).to_have_text("paused")
    box.client.submit(chat_lines(3), label=MARKUP)
    nightly = Schedule(
        "nightly", Recipe([str(tmp_path)]), Timetable("0 2 * * *", "UTC"), str(tmp_path / "out"), host="away"
    )
    Schedules(store_of(box.client).connection).save(nightly)
    expect(tab.get_by_role("region", name="Schedules")).to_contain_text("No scheduler is running for it")
    expect(tab.get_by_role("link", name="Ask about files")).to_be_focused()
    tab.get_by_role("link", name=MARKUP).click()
    wait_for_status(tab, "waiting")
    expect(tab.locator(".notice")).to_contain_text("paused")
    press(tab, "Cancel")
    wait_for_status(tab, "cancelled")
    expect(tab.locator("tbody .badge")).to_have_text(["error"] * 3)
    box.client.resume()
    press(tab, "Retry")
    assert box.client.status(wait_for_status(tab, "completed")).counts.succeeded == 3
    expect(tab.get_by_role("button", name="Failed 0")).to_be_visible()


def test_results_are_read_by_keyboard_and_on_a_phone(tab, box):
    batch_id = answered_table(store_of(box.client), 120)
    tab.set_viewport_size({"width": 360, "height": 700})
    tab.goto(f"{box.url}#/batches/{batch_id}")
    tab.get_by_role("button", name="Next page").press("Enter")
    expect(tab.locator("tbody th").first).to_have_text("51")
    for key in ("Tab", "Tab", "ArrowDown", "ArrowRight", "ArrowRight", "Enter"):
        tab.keyboard.press(key)
    expect(tab.locator("aside mark")).to_have_text("The total is 52.")
    expect(tab.locator("aside mark")).to_be_in_viewport()
    expect(tab.locator("aside .answer")).to_have_text(f"52 {MARKUP}")
    assert fits_the_screen(tab) and tab.locator("main img").count() == 0
    tab.keyboard.press("Escape")
    expect(tab.locator("aside")).to_be_hidden()
    expect(tab.locator(":focus")).to_contain_text(f"52 {MARKUP}")
    press(tab, "Least confident")
    expect(tab.locator("tbody small").first).to_have_text("0.00")
    box.client.delete(batch_id)
    expect(tab.get_by_text("This batch is not here")).to_be_visible()
    for name, heading in [("Ask", "Ask about files"), ("Overview", "Overview")]:
        tab.get_by_role("link", name=name, exact=True).click()
        expect(tab.get_by_role("heading", name=heading)).to_be_visible()
        assert fits_the_screen(tab)


def test_a_key_is_asked_for_and_an_outage_is_told(tab, box):
    server, base_url = box.haloq.server(box.redis_url, env={"HALOQ_API_KEY": "s3cret"})
    routes = PageRoutes(base_url)
    assert routes.send("GET", "/page/overview").status == 401
    tab.goto(routes.url)
    for key, shown in [("guess", "That is not the key."), ("s3cret", "memory is free")]:
        tab.get_by_label("Key").fill(key)
        tab.keyboard.press("Enter")
        expect(tab.get_by_text(shown)).to_be_visible()
    assert tab.context.cookies() == []
    server.kill()
    expect(tab.get_by_role("alert")).to_contain_text("The server cannot be reached")


def test_another_site_s_page_reads_and_changes_nothing(tab, box, tmp_path):
    batch = box.client.submit(chat_lines(1, model="one that nobody serves"))
    (tmp_path / "index.html").write_text(f'<iframe src="{box.url}"></iframe>')
    attempts = """async ([url, id]) => {
        const outcome = (path, how) => fetch(url + path, how).then((got) => got.type, () => "refused");
        return [
            await outcome("page/overview"),
            await outcome("page/overview", {headers: {"x-haloq-page": "1"}}),
            await outcome(`page/batches/${id}/cancel`, {method: "POST", headers: {"x-haloq-page": "1"}}),
            await outcome(`page/batches/${id}/cancel`, {method: "POST", mode: "no-cors"}),
            await outcome(`v1/batches/${id}/cancel`, {method: "POST", mode: "no-cors"}),
        ];
    }"""
    files = functools.partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), files) as other:
        threading.Thread(target=other.serve_forever, daemon=True).start()
        tab.goto(f"http://127.0.0.1:{other.server_port}/")
        outcomes = tab.evaluate(attempts, [box.url, batch.id])
        other.shutdown()
    assert outcomes == ["refused"] * 5
    assert box.client.status(batch.id).status == "in_progress"
    wait_until(lambda: tab.frames[1].url.startswith("chrome-error:"))
