"""What a gate of one model costs on the tour, as a ratio to a plain run of that model.

python benchmarks/gate.py

The gated model is gpt2 after a round trip through float16. Each time is that of a whole process.
"""

import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import transformers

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
    plain = seconds("--mech-models=gpt2")
    shutil.rmtree(Path(folder, "cache"))
    whole = seconds(*gate)
    seconds("--mech-models=gpt2", "--mech-cache")
    cached = seconds(*gate, "--mech-cache")
print(
    f"A plain run takes {plain:.1f} s, a gate {whole / plain:.2f} times that, and {cached / plain:.2f} with the cache."
)
