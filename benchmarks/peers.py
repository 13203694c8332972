"""Run the peer script as a whole process and keep its trace."""

import json
import subprocess
import sys
import time
from pathlib import Path


def run_peer(script: Path, name: str, data: Path, seconds: float, seed: int) -> dict:
    """`trace` has a row each time the peer's best validation score improved."""
    kind, *flags = name.split()
    command = [sys.executable, script, kind, data, "--seconds", str(seconds), "--seed", str(seed)]
    started = time.monotonic()
    output = subprocess.run([*command, *flags], capture_output=True, text=True, check=True).stdout
    trace = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    return {"wall": round(time.monotonic() - started, 1), "trace": trace}
