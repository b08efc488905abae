"""Running shardstep and its peers for a benchmark."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent

Result = dict[str, Any]

DECODE_PEERS = {
    "jax": ["jax_steps.py"],
    "torch-eager": ["torch_decode.py", "eager"],
    "torch-graph": ["torch_decode.py", "graph"],
    "torch-compile": ["torch_decode.py", "compile"],
}


def run(*command: object, env: dict[str, str] | None = None) -> subprocess.CompletedProcess[str]:
    words, env = [str(word) for word in command], os.environ | (env or {})
    try:
        done = subprocess.run(words, capture_output=True, text=True, cwd=ROOT, env=env, check=False)
    except OSError as error:
        sys.exit(f"cannot start {words[0]}: {error}")
    if done.returncode != 0:
        sys.exit(f"{' '.join(words)} failed:\n{done.stderr}")
    return done


@contextmanager
def empty_caches() -> Iterator[None]:
    """What runs meanwhile finds no kernels or plans from earlier runs."""
    before = dict(os.environ)
    with tempfile.TemporaryDirectory() as folder:
        for name in ("SHARDSTEP_CACHE", "CUDA_CACHE_PATH", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
            os.environ[name] = f"{folder}/{name}"
        try:
            yield
        finally:
            os.environ.clear()
            os.environ.update(before)


def run_peer_script(script: str, *arguments: object) -> str:
    return run(sys.executable, ROOT / "bench/peers" / script, *arguments).stdout


def run_example(name: str, program: Path | None, *arguments: object) -> str:
    cargo = ["cargo", "run", "--release", "--no-default-features", "--example", name, "--"]
    return run(*([program.resolve()] if program else cargo), *arguments).stdout


def build(features: str = "") -> Path:
    run("cargo", "build", "--release", "--no-default-features", f"--features={features}")
    metadata = json.loads(run("cargo", "metadata", "--no-deps", "--format-version=1").stdout)
    return Path(metadata["target_directory"]) / "release/shardstep"
