"""LeRobot loading and running a checkpoint. It imports nothing of ours, so it can run as a process of its own.

python act_in_lerobot.py JOBS RESULTS: both are files of `torch.save`, with the arguments and results of `act` by name.
"""

import sys

import torch
from lerobot.configs import PreTrainedConfig
from lerobot.policies.factory import get_policy_class, make_pre_post_processors


def act(folder, moments, seed=1, **overrides):
    """The actions `[B, len(moments), D]` of `select_action`, given one observation after another."""
    config = PreTrainedConfig.from_pretrained(folder, cli_overrides=[f"--{k}={v}" for k, v in overrides.items()])
    policy = get_policy_class(config.type).from_pretrained(folder, config=config, strict=True)
    before, after = make_pre_post_processors(config, pretrained_path=str(folder))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return torch.stack([after(policy.select_action(before(dict(moment)))) for moment in moments], dim=1)


if __name__ == "__main__":
    jobs = torch.load(sys.argv[1], weights_only=True)
    results = {name: act(**job) for name, job in jobs.items()}
    assert not [module for module in sys.modules if module.startswith("vla_rl")]
    torch.save(results, sys.argv[2])
