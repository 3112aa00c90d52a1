"""What a gate of one model costs on the tour, as a ratio to a plain run of that model.

python benchmarks/gate.py

The gated model is gpt2 after a round trip through float16. Each time is that of a whole process. Those vary
by a quarter, so each figure is the median of several rounds.
"""

import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import transformers

ROUNDS = 5

with tempfile.TemporaryDirectory() as folder:
    transformers.AutoModelForCausalLM.from_pretrained("gpt2").half().float().save_pretrained(Path(folder, "rounded"))
    transformers.AutoTokenizer.from_pretrained("gpt2").save_pretrained(Path(folder, "rounded"))

    def seconds(*flags):
        started = time.perf_counter()
        command = [Path(sys.executable).with_name("mechtest"), "run", "-m", "tour and not mech_alternative", *flags]
        subprocess.run([*command, "--mech-cache-dir=cache"], cwd=folder, check=True, capture_output=True)
        return time.perf_counter() - started

    gate = "--mech-baseline=gpt2", "--mech-models=rounded"
    # The tour's claims on name movers are about gpt2, so only gpt2 gives a plain run of as many claims.
    rounds = []
    for _ in range(ROUNDS):
        shutil.rmtree(Path(folder, "cache"), ignore_errors=True)
        plain = seconds("--mech-models=gpt2", "--mech-cache")
        cached = seconds(*gate, "--mech-cache")
        shutil.rmtree(Path(folder, "cache"))
        rounds.append((plain, seconds(*gate, "--mech-cache") / plain, cached / plain))
for name, values in zip(("A plain run, in s", "A gate", "With the cache"), zip(*rounds, strict=True), strict=True):
    print(f"{name}: {statistics.median(values):.2f}, from {min(values):.2f} to {max(values):.2f}")
