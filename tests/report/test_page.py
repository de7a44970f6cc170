"""The report of a large run: its text, and its page in a real browser."""

import shutil
from pathlib import Path

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By
from support import write

TOOLS = ("trim", "align", "call")


def large_report(samples):
    steps = []
    for number in range(samples):
        for stage, tool in enumerate(TOOLS):
            seconds = 200 if (number, tool) == (4, "call") else 5 + (number * 7 + stage) % 50
            started = 1.8e9 + number // 4 * 60 + stage * 60
            steps.append(
                {
                    "step": f"s{number}/{tool}",
                    "sample": f"s{number}",
                    "tool": tool,
                    "status": "permanentFail" if (number, tool) == (7, "call") else "success",
                    "uuids": [f"GPU-{number % 4}"] * (tool == "align"),
                    "queued": started - 1,
                    "started": started,
                    "ended": started + seconds,
                    "run_seconds": seconds,
                }
            )
    results = [
        {"sample": f"s{n}", "status": "failed" if n == 7 else "success"} for n in range(samples)
    ]
    facts = {"workflow": "main.cwl", "command": "cwl-cuda '</script><b>x'", "started": 1.8e9}
    return write("run.json", {"version": 1, **facts, "steps": steps, "samples": results})


def test_the_text_has_a_line_for_each_tool_and_the_failures(cli):
    lines = cli("report", large_report(1000)).out.splitlines()
    rows = {line.split()[0]: line.split()[1:5] for line in lines if line.startswith(TOOLS)}
    assert rows["call"] == ["1000", "999", "0", "1"] and list(rows) == list(TOOLS)
    assert len(lines) < 25 and any("s7/call" in line for line in lines)


@pytest.fixture
def browser(tmp_path):
    if not (shutil.which("chromium") and shutil.which("chromedriver")):
        pytest.skip("needs tests/engines/install.sh browser")
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    flags = ["headless", "no-sandbox", "disable-dev-shm-usage", "window-size=1200,900"]
    for flag in [
        *flags,
        "host-resolver-rules=MAP * ~NOTFOUND",
        f"user-data-dir={tmp_path}/browser",
    ]:
        options.add_argument(f"--{flag}")
    home = {"HOME": str(tmp_path), "PATH": "/usr/bin:/bin"}
    service = webdriver.ChromeService(shutil.which("chromedriver"), env=home)
    with webdriver.Chrome(options, service) as driver:
        yield driver


@pytest.mark.parametrize("samples", [10, 1000])
def test_search_sort_and_zoom(cli, browser, samples):
    assert cli("report", large_report(samples), "--html", "page.html").code == 0
    browser.get(Path("page.html").absolute().as_uri())

    def find(selector):
        return browser.find_element(By.CSS_SELECTOR, selector)

    def shown():
        rows = "[...document.querySelectorAll('#steps tbody tr')].filter(r => r.offsetHeight)"
        return browser.execute_script(f"return {rows}.map(r => r.cells[0].textContent)")

    assert find("code").text == "cwl-cuda '</script><b>x'" and "2027-01-1" in find("p").text
    assert find("#samples tbody tr").text.split() == ["s7", "failed", "done", "done", "failed"]
    assert len(shown()) == 3 * samples
    find("#search").send_keys("call FAIL")
    assert shown() == ["s7/call"]
    find("#samples tbody tr:nth-child(3)").click()
    assert shown() == ["s1/trim", "s1/align", "s1/call"]
    find("#search").send_keys("\b\b\b")
    for _ in range(2):
        find("#steps th:nth-child(6) button").click()
    assert shown()[0] == "s4/call"  # 3.3 min is longer than 54.0 s
    find("#steps th button").click()
    assert shown()[::3] == [f"s{number}/align" for number in range(samples)]

    def width():
        return browser.execute_script(
            "return arguments[0].getBoundingClientRect().width", find(".bar rect")
        )

    before, axis = width(), find("#axis").get_attribute("textContent")
    for _ in range(3):
        find("#zoom-in").click()
    assert width() == pytest.approx(8 * before, rel=0.1)
    assert find("#axis").get_attribute("textContent") != axis
    find("#zoom-reset").click()
    assert width() == pytest.approx(before, rel=0.1)
    assert not [entry for entry in browser.get_log("browser") if entry["level"] == "SEVERE"]
