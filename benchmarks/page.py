"""How long a report of 5,000 cells takes to write, and to open in chromium.

python benchmarks/page.py [INDEX.HTML ...]

Pages that are named are opened in turn with it, five times over.
"""

import shutil
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from playwright.sync_api import sync_playwright

from mechtest import Verdict
from mechtest.report.files import write_reports
from mechtest.results.cells import Cell, Claim, Judged, Results
from mechtest.results.universality import conclude

rng, cells, figures = np.random.default_rng(0), [], {}
for claim, model in np.ndindex(250, 20):
    name, value = f"{claim}-{model}", rng.random()
    figures[name] = {"kind": "heatmap", "title": name, "xlabel": "head", "ylabel": "layer", "ticks": None}
    figures[name]["values"] = rng.random((12, 12)).round(2).tolist()
    evidence = [Judged(value, value - 0.1, value + 0.1, 50, 0.01, "effect", ">", [0.5], Verdict.SUPPORTED)]
    cells.append(
        Cell(
            f"c{claim}",
            {},
            f"m{model}",
            f"f{model // 5}",
            Verdict.SUPPORTED,
            evidence,
            attachments=[name],
            command="pytest",
        )
    )
results = conclude(Results([Claim(f"c{claim}", f"Claim {claim}") for claim in range(250)], cells, attachments=figures))
with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
    start = time.perf_counter()
    write_reports(results, Path(folder))
    print(f"Written in {time.perf_counter() - start:.0f} s")
    browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
    seconds = {path: [] for path in (Path(folder, "index.html"), *(Path(name).resolve() for name in sys.argv[1:]))}
    for path in 5 * list(seconds):
        tab, start = browser.new_page(offline=True), time.perf_counter()
        tab.goto(path.as_uri())
        tab.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done)))")
        seconds[path].append(time.perf_counter() - start)
        tab.close()
    for path, taken in seconds.items():
        print(f"{path}: {path.stat().st_size / 1e6:.1f} MB, opened and painted in {np.median(taken):.2f} s")
