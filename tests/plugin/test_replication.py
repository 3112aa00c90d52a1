"""The tools of a replication: a paper's scope, its published effect, and its authors' files."""

import hashlib
import http.server
import threading
from functools import partial

import numpy as np
import pytest

from mechtest import Estimate, MechtestError, Unavailable, decide, material, mean
from mechtest.fixtures import human_passages

CONTENT, COMMIT = b"clean,answer\n", "a" * 40
PINNED = {"commit": COMMIT, "sha256": hashlib.sha256(CONTENT).hexdigest()}


@pytest.mark.parametrize(("published", "null"), [(4.0, 0.0), (-2.0, 0.0), (0.1, 0.5)])
@pytest.mark.parametrize(
    ("low", "high", "size", "verdict"),
    [
        (0.6, 3, "replicated", "supported"),
        (-0.05, 0.08, "absent", "refuted"),
        (-0.09, -0.01, "absent", "refuted"),
        (-0.6, -0.05, "reversed", "refuted"),
        (-0.3, 0.4, "smaller", "refuted"),
        (0.2, 0.9, "smaller", "inconclusive"),
        (0.2, 1.2, "unclear", "inconclusive"),
        (-0.2, 0.7, "unclear", "inconclusive"),
    ],
)
def test_the_size_is_that_of_the_share_of_the_published_effect(published, null, low, high, size, verdict):
    ends = sorted(null + share * (published - null) for share in (low, high))
    evidence = Estimate(np.mean(ends), *ends, 20, "effect").replicates(published, null=null)
    assert (evidence.size, evidence.verdict) == (size, verdict)
    assert f"{size}, beside the published {published:g}" in str(evidence)


def test_a_size_survives_decide_and_a_plain_comparison_has_none():
    values = np.random.default_rng(0).normal(0.3, 0.1, 200)
    assert decide(lambda some: mean(some).replicates(1), values).size == "smaller"
    assert decide(lambda some: mean(some).replicates(1, at_least=0.2), values).size == "replicated"
    assert (mean(values) > 0).size is None


@pytest.mark.parametrize(("options", "hint"), [({"null": 2}, "no effect to replicate"), ({"at_least": 50}, "0 to 1")])
def test_what_cannot_be_replicated_is_refused(options, hint):
    with pytest.raises(MechtestError, match=hint):
        mean([1, 2, 3]).replicates(2, **options)


def test_only_the_cells_in_scope_say_whether_a_paper_is_reproduced(project):
    project.write("""
        def level(model): return near({'a': 1, 'b': 0.5, 'c': 0}[model.name])
        @claim('Own', source='Paper', scope='a', threshold_from='paper', control='A twin.', amendments='It was moved.')
        def test_own(model):
            attach({0: near(0), 1: 2.0}, 'By layer')
            assert level(model).replicates(1)
        @claim('Wrong', source='Paper', scope=['a', 'c'])
        def test_wrong(model): assert level(model).replicates(1)
        @claim('Close', source='Paper', scope='b')
        def test_close(model): assert level(model).replicates(1)
        @claim('Far', source='Paper', scope='lab/large')
        def test_far(model): assert level(model) > -1
    """)
    project.run("--mech-models=a,b,c", "--mech-update", report=True).stdout.fnmatch_lines(
        ["On the papers' own models: 1 reproduced, 1 not reproduced, 1 undecided, 1 untested."]
    )
    results = project.json()
    assert [(each["reproduction"], each["outcome"]) for each in results["claims"]] == [
        ("reproduced", "fail"), ("not_reproduced", "fail"), ("undecided", "fail"), ("untested", "pass"),
    ]  # fmt: skip
    own = {cell["model"]: cell for cell in results["cells"] if cell["claim"] == "test_own"}
    assert {name: cell["in_scope"] for name, cell in own.items()} == {"a": True, "b": False, "c": False}
    assert [own["c"]["evidence"][0][key] for key in ("published", "null", "size")] == [1, 0, "absent"]
    assert results["attachments"][own["a"]["attachments"][0]]["series"]["estimate"][1] == [2, 2, 2]
    for name in ("index.html", "summary.md", "matrix.csv", "matrix.tex"):
        assert all(part in (project.path / "out" / name).read_text() for part in ("It was moved.", "absent")), name
    assert "test_far --mech-models lab/large" in (project.path / "out/index.html").read_text()
    project.run("--mech-models=a,b,c", "-m", "mech_in_scope", report=True)
    assert set(project.verdicts()) == {("test_own", "a"), ("test_wrong", "a"), ("test_wrong", "c"), ("test_close", "b")}


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves one repository on loopback, and lists the requests."""
    (folder := tmp_path / "served/lab/repo" / COMMIT / "data").mkdir(parents=True)
    (folder / "a b.csv").write_bytes(CONTENT)
    requests = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requests.append(self.path)

    with http.server.HTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path / "served")) as listening:
        threading.Thread(target=listening.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setattr("mechtest.prompts.materials.HOST", f"http://127.0.0.1:{listening.server_port}")
        monkeypatch.setattr("pooch.os_cache", lambda name: tmp_path / "cache" / name)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("MECHTEST_MATERIALS", str(tmp_path / "own"))
        yield requests
        listening.shutdown()


def test_a_material_is_downloaded_once_and_again_if_it_is_damaged(server):
    path = material("lab/repo/data/a b.csv", **PINNED)
    assert (material("lab/repo/data/a b.csv", **PINNED).read_bytes(), len(server)) == (CONTENT, 1)
    path.write_bytes(b"cut")
    assert (material("lab/repo/data/a b.csv", **PINNED).read_bytes(), len(server)) == (CONTENT, 2)


def test_a_wrong_hash_is_an_error_and_a_missing_file_is_unavailable(server):
    with pytest.raises(MechtestError, match="another hash") as wrong:
        material("lab/repo/data/a b.csv", commit=COMMIT, sha256="0" * 64)
    assert not isinstance(wrong.value, Unavailable)
    with pytest.raises(Unavailable, match="MECHTEST_MATERIALS"):
        material("lab/repo/gone.csv", **PINNED)


def test_the_users_folder_comes_first_and_is_never_changed(server, tmp_path):
    (path := tmp_path / "own/lab/repo/data/a b.csv").parent.mkdir(parents=True)
    path.write_bytes(CONTENT)
    assert material("lab/repo/data/a b.csv", **PINNED) == path
    path.write_bytes(b"edited")
    with pytest.raises(MechtestError, match="left as it is"):
        material("lab/repo/data/a b.csv", **PINNED)
    assert (path.read_bytes(), server) == (b"edited", [])


@pytest.mark.parametrize(
    ("name", "changed"),
    [("lab/repo/../../x", {}), ("x.csv", {}), ("a/b/c", {"commit": "main"}), ("a/b/c", {"sha256": "1"})],
)
def test_a_material_that_is_not_pinned_is_refused(server, name, changed):
    with pytest.raises(MechtestError, match="got "):
        material(name, **PINNED | changed)
    assert server == []


def test_a_cell_records_its_material_or_is_unavailable(project, server):
    project.write(f"""
        @claim('It reads')
        @pytest.mark.parametrize('name', ['data/a b.csv', 'gone.csv'])
        def test_it(model, name): assert near(len(material('lab/repo/' + name, **{PINNED}).read_bytes())) > 0
    """)
    project.run("--mech-models=a", report=True)
    found, gone = project.json()["cells"]
    assert (found["verdict"], gone["verdict"]) == ("supported", "unavailable")
    assert PINNED["sha256"] in found["setup"]["materials"]


def test_human_passages_are_the_openings_of_whole_documents(tmp_path, monkeypatch):
    (tmp_path / "cor").write_text("One two three four\nToo short\n")
    (tmp_path / "conllu").write_text("# newdoc id = 1\n# text = Five six.\n1\tFive\n\n# text = Seven eight.\n")
    monkeypatch.setattr("mechtest.fixtures.corpus.material", lambda name, **_: tmp_path / name.rpartition(".")[2])
    assert {each.text for each in human_passages(3)} == {"One two three", "Five six. Seven"}
    with pytest.raises(MechtestError, match="expected 1 to 4"):
        human_passages(5)
