"""Running shardstep and its peers for a benchmark."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent

Result = dict[str, Any]


def run(*command: object) -> subprocess.CompletedProcess[str]:
    words = [str(word) for word in command]
    try:
        done = subprocess.run(words, capture_output=True, text=True, cwd=ROOT, check=False)
    except OSError as error:
        sys.exit(f"cannot start {words[0]}: {error}")
    if done.returncode != 0:
        sys.exit(f"{' '.join(words)} failed:\n{done.stderr}")
    return done


def run_peer_script(script: str, *arguments: object) -> str:
    return run(sys.executable, ROOT / "bench/peers" / script, *arguments).stdout


def build() -> Path:
    run("cargo", "build", "--release", "--no-default-features")
    metadata = json.loads(run("cargo", "metadata", "--no-deps", "--format-version=1").stdout)
    return Path(metadata["target_directory"]) / "release/shardstep"
