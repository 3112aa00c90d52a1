"""Gates on pretrained models, with the tour's claims."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.rehearsal]
CHANGES = """
import transformers

def gpt2():
    net = transformers.AutoModelForCausalLM.from_pretrained("gpt2").requires_grad_(False)
    return net, transformers.AutoTokenizer.from_pretrained("gpt2")

def rounded():
    net, tokenizer = gpt2()
    return net.half().float(), tokenizer

def zeroed():
    net, tokenizer = gpt2()
    for layer, head in [(9, 9), (9, 6), (10, 0)]:
        net.transformer.h[layer].attn.c_proj.weight[64 * head : 64 * head + 64] = 0
    return net, tokenizer

def permuted():
    net, tokenizer = gpt2()
    for into, out in ((block.attn.c_attn, block.attn.c_proj) for block in net.transformer.h):
        for part in (into.weight, into.bias):
            part.copy_(part.unflatten(-1, (3, 768)).roll(320, -1).flatten(-2))
        out.weight.copy_(out.weight.roll(320, 0))
    return net, tokenizer

def destroyed():
    net, tokenizer = gpt2()
    for block in net.transformer.h:
        block.attn.c_proj.weight.normal_(0, 0.2)
    return net, tokenizer
"""


def gate(folder, baseline, models):
    flags = [f"--mech-baseline={baseline}", f"--mech-models={models}", "--mech-report=out"]
    environment = os.environ | {"PYTHONPATH": str(Path(sys.prefix, "torchao"))}
    command = [Path(sys.executable).with_name("mechtest"), "run", "-m", "tour", *flags]
    code, by_model = subprocess.run(command, cwd=folder, env=environment).returncode, {}
    for cell in json.loads((folder / "out/results.json").read_text())["cells"]:
        if cell["baseline"]:
            by_model.setdefault(cell["model"], []).append(cell["baseline"])
    return code, by_model


def test_four_copies_of_gpt2(tmp_path):
    names = ("rounded", "zeroed", "permuted", "destroyed")
    (tmp_path / "changes.py").write_text(CHANGES)
    listed = (f'{name} = {{ build = "changes:{name}" }}' for name in names)
    (tmp_path / "pyproject.toml").write_text("\n".join(["[tool.mechtest.models]", *listed]))
    code, found = gate(tmp_path, "gpt2", ",".join(names))
    assert code == 1
    assert [cell["status"] for cell in found["rounded"]] == ["kept"] * 6
    assert {"L9H9", "L9H6", "L10H0"} <= {site for cell in found["zeroed"] for site, *_ in cell["sites"]}
    assert {cell["mechanism"] for cell in found["permuted"]} == {"moved", ""}
    assert [cell["status"] for cell in found["destroyed"]].count("lost") == 5


def test_the_manuals_lora_and_int8_copy(tmp_path):
    manual = (Path(__file__).parents[1] / "docs/gating.md").read_text()
    for name, language in (("tune.py", "python"), ("pyproject.toml", "toml")):
        (tmp_path / name).write_text(re.search(rf"```{language}\n(.*?)```", manual, re.DOTALL)[1])
    subprocess.run([sys.executable, "tune.py"], cwd=tmp_path, check=True)
    found = gate(tmp_path, "SmolLM2-135M-Instruct", "shouting,int8")[1]
    assert ([cell["status"] for cell in found["int8"]], len(found["shouting"])) == (["kept"] * 3, 3)
