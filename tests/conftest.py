import functools
import gc
import json
import os
import sys
import textwrap
import weakref
from types import SimpleNamespace

import hypothesis
import pytest
import torch
from hypothesis.internal.conjecture import providers

import tiny
from mechtest import load_model
from mechtest.core import recording
from reference import MaskedReference, Reference

# pytester moves HOME, which would download the models and list the fonts again.
os.environ.setdefault("XDG_CACHE_HOME", os.path.expanduser("~/.cache"))
# Tiny models gain nothing from threads, which would only fight with the other workers.
torch.set_num_threads(1)
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """A sweep's cells are compared with the reference on the sweep's own pairs, which a claim may not do."""
    for item in items:
        item.add_marker(pytest.mark.filterwarnings("ignore:.*is tested on pairs that selected it"))


@pytest.fixture(scope="module", autouse=True)
def short_collections():
    """Each dropped model costs a garbage collection, which need not walk the libraries imported so far."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def same_examples(request, monkeypatch):
    """Hypothesis also draws the constants of imported modules, and those depend on what a worker has run before."""
    if hypothesis.is_hypothesis_test(request.function):
        monkeypatch.setattr(providers, "_get_local_constants", providers.Constants)


@pytest.fixture(autouse=True)
def nothing_seen(monkeypatch):
    """Outside a claim, the process remembers the weights and the grouped prompts that it has measured."""
    monkeypatch.setattr("mechtest.runtime.loading.files._seen", {})
    monkeypatch.setattr("mechtest.stats.units._grouped", weakref.WeakSet())


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    @functools.cache
    def write(architecture="llama", **options):
        if architecture in tiny.MASKED:
            return tiny.write_masked(tmp_path_factory.mktemp(architecture), architecture, **options)
        return tiny.write(tmp_path_factory.mktemp(architecture), architecture, **options)

    return write


@pytest.fixture(scope="session")
def bench_of(folder_of):
    @functools.cache
    def build(architecture):
        folder = folder_of(architecture)
        reference = (MaskedReference if architecture in tiny.MASKED else Reference)(folder)
        pairs = reference.solvable(tiny.pairs())
        return SimpleNamespace(model=load_model(folder, device="cpu"), reference=reference, pairs=pairs, folder=folder)

    def afresh(architecture):
        """What an earlier test measured in other batches is rounded differently."""
        bench = build(architecture)
        bench.model.core.memo.arrays.clear()
        bench.model.core.traces.clear()
        return bench

    return afresh


@pytest.fixture(params=tiny.ARCHITECTURES)
def each(request, bench_of):
    """A tiny model of each architecture, with its slow reference and pairs of mixed lengths."""
    return bench_of(request.param)


@pytest.fixture(params=tiny.MASKED)
def masked(request, bench_of):
    return bench_of(request.param)


@pytest.fixture
def one(bench_of):
    return bench_of("llama")


@pytest.fixture(scope="session")
def writer():
    return load_model("planted-writer", device="cpu")


@pytest.fixture(scope="session")
def gpt2():
    return load_model("gpt2", device="cpu")


@pytest.fixture
def record():
    recording.active.append(recording.Recording())
    yield recording.current()
    recording.active.pop()


class Project:
    """A user's project with four tiny models in two families: a and b are Llamas, c and d are GPT-2s."""

    def __init__(self, pytester, folder_of):
        self.pytester, self.path = pytester, pytester.path
        models = {"a": ("llama", 0), "b": ("llama", 1), "c": ("gpt2", 0), "d": ("gpt2", 1)}
        listed = [
            f'{name} = {{ path = "{folder_of(kind, seed=seed)}", family = "{kind}", parameters = {seed + 1} }}'
            for name, (kind, seed) in models.items()
        ]
        pytester.makepyprojecttoml("[tool.pytest.ini_options]\n[tool.mechtest.models]\n" + "\n".join(listed))

    def write(self, source, name="test_claims"):
        header = """
            import numpy as np, pytest
            from mechtest import *
            def near(x): return mean(x + np.linspace(-0.1, 0.1, 21), name="level")
            PAIRS = Pairs({"clean": f" store {a} to", "corrupt": f" store {b} to", "answer": f" {a}", "foil": f" {b}"}
                          for a, b in [("Mary", "John"), ("Tom", "Anna"), ("Paul", "Kate"), ("Sam", "Amy")])
        """
        self.pytester.makepyfile(**{name: textwrap.dedent(header) + textwrap.dedent(source)})

    def run(self, *arguments, report=False):
        return self.pytester.runpytest_inprocess(*arguments, *["--mech-report=out"] * report)

    def json(self, name="out/results.json"):
        return json.loads((self.path / name).read_text())

    def verdicts(self, name="out/results.json"):
        return {(cell["claim"], cell["model"]): cell["verdict"] for cell in self.json(name)["cells"]}


@pytest.fixture
def keeps_libraries(monkeypatch):
    """pytester forgets what an inner run imports, and compiled libraries cannot be imported twice."""

    def restore(_):
        for name, module in list(sys.modules.items()):
            if "pytest-of-" in str(vars(module).get("__file__") if hasattr(module, "__dict__") else ""):
                del sys.modules[name]

    monkeypatch.setattr("_pytest.pytester.SysModulesSnapshot.restore", restore)
    # A file rewritten within a second, at the same size, would be read from stale bytecode.
    monkeypatch.setattr(sys, "dont_write_bytecode", True)


@pytest.fixture
def project(keeps_libraries, pytester, folder_of, monkeypatch):
    # Wide enough that no sentence which a test looks for is wrapped.
    monkeypatch.setenv("COLUMNS", "2000")
    return Project(pytester, folder_of)
