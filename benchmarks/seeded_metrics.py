"""Record the metrics and final weights of a short seeded run of every algorithm, and compare two records.

A change that only moves or renames code must leave them identical:

    python benchmarks/seeded_metrics.py before.json                          # on the old checkout
    python benchmarks/seeded_metrics.py after.json --against before.json     # on the new one

Both must run on the same machine, since another processor rounds otherwise.
"""

import argparse
import contextlib
import hashlib
import io
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors.numpy import load_file

import vla_rl

SHORT = "eval.episodes=1 eval.videos=0 val.episodes=1 val.every=2 sim.workers=0 sim.max_steps=40 algo.iterations=3"
ON_POLICY = f"{SHORT} algo.episodes=16"
PPO = f"{ON_POLICY} algo.critic_warmup=1"
OFF_POLICY = f"{SHORT} algo.episodes=6 algo.warmup_actions=100 algo.critic_only_updates=10 algo.batch_size=16"
CASES = {
    "ppo": f"train {PPO}",
    "ppo_options": f"train {PPO} algo.timeout=bootstrap algo.value_head=hl_gauss algo.curriculum=frontier "
    "algo.start_kl_weight=0.1 algo.entropy_weight=0.01 algo.micro_batch=16 algo.normalise_length=true",
    "flow_noise": f"train recipe=mini_flow_noise {PPO}",
    "dppo": f"train recipe=mini_dppo {PPO}",
    "tokens": f"train recipe=mini_token_ppo {PPO}",
    "grpo": f"train recipe=mini_grpo {ON_POLICY} algo.group_size=4",
    "residual": f"train algo=residual {OFF_POLICY} algo.iterations=10 algo.base_episodes=4 algo.search_episodes=6 "
    "algo.update_ratio=0.1 algo.critic_skill=0",
    "dsrl": f"train algo=dsrl {OFF_POLICY} algo.base_episodes=4",
    "rlpd": f"train algo=rlpd {OFF_POLICY} algo.update_ratio=0.05 algo.image_size=32 data.path=DATA",
    "sft": "sft data.path=DATA sft.steps=20 sft.batch_size=16 sft.micro_batch=6",
    "classifier": "classifier labels.episodes=16 labels.actor=expert classifier.steps=10 sim.workers=0",
    "ppo_ddp": f"torchrun train {PPO}",
    "grpo_fsdp": f"torchrun train recipe=mini_grpo {ON_POLICY} algo.group_size=4 runtime.parallel=fsdp",
}
TORCHRUN = "-m torch.distributed.run --rdzv-backend c10d --rdzv-conf store_type=file --nproc-per-node 2"


def record(case: str, folder: Path, data: Path) -> dict[str, Any]:
    """Run one case. Returns its metrics without their timings, its episodes and a hash of the weights it saved."""
    command, *arguments = [*case.replace("DATA", str(data)).split(), f"run.dir={folder}"]
    if command == "torchrun":
        script = Path(vla_rl.__file__).parents[1] / "scripts" / f"{arguments.pop(0)}.py"
        variables = os.environ | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "OMP_NUM_THREADS": "1"}
        launch = [sys.executable, *TORCHRUN.split(), str(script), *arguments]
        subprocess.run(launch, env=variables, check=True, stdout=subprocess.DEVNULL)
    else:
        getattr(vla_rl, command)(*arguments)
    digest = hashlib.sha256()
    for file in sorted([*folder.glob("policy/*.safetensors"), *folder.glob("classifier/*.safetensors")]):
        for name, values in sorted(load_file(file).items()):
            digest.update(name.encode() + values.tobytes())
    metrics = [{key: row[key] for key in row if not key.endswith("_s")} for row in _rows(folder / "metrics.jsonl")]
    return {"metrics": metrics, "episodes": _rows(folder / "episodes.jsonl"), "weights": digest.hexdigest()}


def _rows(file: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("output", type=Path)
    parser.add_argument("--against", type=Path, help="an earlier record")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    options = parser.parse_args()
    earlier = json.loads(options.against.read_text()) if options.against else {}
    torch.set_num_threads(1)
    records, changed = {}, False
    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch, "data")
        for name in options.cases:
            with contextlib.redirect_stdout(io.StringIO()):
                if "DATA" in CASES[name] and not data.exists():
                    vla_rl.collect(f"data.path={data}", "data.episodes_per_task=1", "sim.workers=0")
                records[name] = record(CASES[name], Path(scratch, name), data)
            if name in earlier:
                parts = [part for part, found in records[name].items() if found != earlier[name][part]]
                changed |= bool(parts)
                print(f"{name:12}{'changed: ' + ', '.join(parts) if parts else 'identical'}", flush=True)
            else:
                print(f"{name:12}recorded", flush=True)
    options.output.write_text(json.dumps(records, indent=1))
    return int(changed)


if __name__ == "__main__":
    sys.exit(main())
