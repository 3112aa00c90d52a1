"""The page's main paths in a second browser."""

import base64
from pathlib import Path

import pytest
from selenium import webdriver
from selenium.webdriver.support.ui import Select, WebDriverWait

from mechtest.report import page as page_module
from mechtest.report.layout import anchor
from mechtest.results.storage import read_results
from pages import effects, pages_in

PROGRAMS = Path(__file__).parents[2] / ".venv-firefox/bin"
OWN = f"#{anchor(next(cell for cell in effects().cells if cell.in_scope))}"
pytestmark = pytest.mark.skipif(not (PROGRAMS / "geckodriver").exists(), reason="needs `make .venv-firefox/installed`")


@pytest.fixture(scope="module")
def program():
    options = webdriver.FirefoxOptions()
    options.binary_location = str(PROGRAMS / "FirefoxApp/firefox")
    options.add_argument("--headless")
    options.set_preference("network.dns.disabled", True)
    with webdriver.Firefox(options, webdriver.FirefoxService(str(PROGRAMS / "geckodriver"))) as driver:
        driver.set_window_size(1200, 900)
        yield driver


@pytest.fixture
def firefox(program):
    """In a used tab, `get` returns before the new file has loaded if both addresses end in the same fragment."""
    program.switch_to.new_window("tab")
    return program


@pytest.fixture(params=["whole", "folded"])
def address(request, tmp_path, monkeypatch):
    monkeypatch.setattr(page_module, "FOLDED_CELLS", 0 if request.param == "folded" else 99)
    (tmp_path / "index.html").write_text(page_module.page(effects()))
    return (tmp_path / "index.html").as_uri()


def shown(firefox, selector):
    return [
        " ".join(each.text.split()) for each in firefox.find_elements("css selector", selector) if each.is_displayed()
    ]


def test_the_answers_the_comparison_and_the_address(firefox, address):
    firefox.get(address)
    standing = "reproduced (part of its figure is shown, with no upper bound; exploratory)"
    assert shown(firefox, ".papers td")[:2] == [standing, "an effect of 3"]
    firefox.find_element("css selector", "[title='ant and bee']").click()
    WebDriverWait(firefox, 10).until(lambda _: "disagree" in firefox.current_url and shown(firefox, "output"))
    assert [each.split()[0] for each in shown(firefox, "tbody[data-claim]")] == ["Entries"]
    Select(firefox.find_element("name", "verdict")).select_by_value("")
    assert (len(shown(firefox, "tbody[data-claim]")), firefox.current_url) == (2, f"{address}?model=ant&beside=bee")
    firefox.back()
    WebDriverWait(firefox, 10).until(lambda _: len(shown(firefox, "tbody[data-claim]")) == 1)


def test_a_link_to_a_cell_its_forest_plot_and_its_circuit(firefox, address):
    firefox.get(address + OWN)
    assert firefox.current_url == address + OWN
    assert "smaller, 2% short of the threshold" in shown(firefox, "#claim-effect .forest")[0]
    firefox.find_element("css selector", f"{OWN} .its-code summary").click()
    assert all(part in shown(firefox, OWN)[0] for part in ("3.40 [3.38, 3.42]", "The prompts are ours", "def few"))
    figure = firefox.find_element("css selector", "[data-picture]")
    firefox.execute_script("arguments[0].focus()", figure)
    for _ in range(10):
        if shown(firefox, ".readout b") != ["L9H9"]:
            webdriver.ActionChains(firefox).send_keys(webdriver.Keys.ARROW_RIGHT).perform()
    assert len(shown(firefox, ".readout li")) == len(firefox.find_elements("css selector", ".lit line")) == 8


@pytest.mark.slow
def test_printing_gives_the_summary_what_is_open_and_a_table_that_is_filtered(firefox, tmp_path):
    (built := tmp_path / "index.html").write_text(page_module.page(read_results(Path(__file__).parents[2] / "reports")))
    counts = []
    for ending in ("", "?q=heads", "#claim-test_cycles_are_circles"):
        firefox.switch_to.new_window("tab")
        firefox.get(built.as_uri() + ending)
        counts.append(pages_in(base64.b64decode(firefox.print_page())))
    assert counts[0] <= 12
    assert all(counts[0] < count for count in counts[1:]), counts
