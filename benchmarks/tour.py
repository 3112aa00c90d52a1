"""How long `make findings` takes, to its first verdict and to its end, in seconds and in plain matrix products.

python benchmarks/tour.py [CHECKOUT ...]

Each checkout needs its .venv. The models must be on disk.
"""

import os
import re
import subprocess
import sys
import time
from pathlib import Path

from sweeps import matmul_rate

rate = matmul_rate()
print(f"Matrix multiplication runs at {rate / 1e9:.0f} GFLOP/s")
for checkout in sys.argv[1:] or [Path(__file__).parents[1]]:
    started, first, output = time.perf_counter(), None, b""
    run = subprocess.Popen(["make", "findings"], cwd=checkout, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    while chunk := os.read(run.stdout.fileno(), 2**16):
        output += chunk
        if first is None and re.search(rb"^\.(?!venv)|SUPPORTED", output, re.MULTILINE):
            first = time.perf_counter() - started
    whole, lines = time.perf_counter() - started, output.decode().splitlines()
    print(
        f"{checkout}: the first verdict after {first:.1f} s, and all after {whole:.0f} s, or {whole * rate / 1e12:.1f} "
        f"TFLOP; {len(lines)} lines of up to {max(map(len, lines))} characters; exit {run.wait()}"
    )
