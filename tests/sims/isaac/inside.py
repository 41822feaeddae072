"""What the tests do under Isaac Lab's Python. The simulator runs in that process, as it would in a trainer's."""

import importlib.util
import logging
import random
from unittest import mock

import numpy as np

from vla_rl.contracts import Episode

OPEN = {}


def compile_quickly():
    """Optimising Newton's kernels takes minutes, and the tests run them for seconds."""
    import warp

    warp.config.optimization_level = 0


def start(sim):
    """Opens `sim` in place of the one before. Returns what it changed in the process."""
    stop()
    before = _process()
    OPEN["env"] = sim.open()
    return [name for name, value in _process().items() if value != before[name]]


def stop():
    if OPEN:
        OPEN.pop("env").close()


def open_and_close(sim):
    sim.open().close()


def reset(slots, indices):
    env = OPEN["env"]
    return env.reset(slots, [Episode(env.spec.suite, 0, "train", index) for index in indices]).on_host()


def step(slots, actions):
    outcome = OPEN["env"].step(slots, np.array(actions, np.float32))
    return type(outcome)(**{**vars(outcome), "observation": outcome.observation.on_host()})


def blocks():
    """`[N, 3]`, from each slot's origin."""
    scene = _task().scene
    return (scene["block"].data.root_pos_w.torch - scene.env_origins).cpu().numpy()


def starts_by_both_ways(indices, delayed):
    """The joints and blocks after resetting the slots together, and then singly, and the scene's resets in the first.

    With `delayed`, the scene's reset draws a number, as a delayed actuator's does.
    """
    import torch

    scene, adapter, sizes = _task().scene, OPEN["env"]._batch._task, []
    stock, slots = scene.reset, list(range(len(indices)))

    def counted(env_ids):
        sizes.append(len(env_ids))
        stock(env_ids)
        if delayed:
            torch.rand(len(env_ids), device=env_ids.device)

    with mock.patch.object(scene, "reset", counted), mock.patch.object(adapter, "_together", adapter._together):
        together, resets = np.hstack([reset(slots, indices).state["joint_pos"], blocks()]), list(sizes)
        reset(slots, [index + 1000 for index in indices])
        joints = [reset([slot], [index]).state["joint_pos"][0] for slot, index in enumerate(indices)]
        return together, np.hstack([joints, blocks()]), resets


def raise_cubes(heights):
    cube = _task().scene["object"]
    poses = cube.data.root_pose_w.torch.clone()
    poses[:, 2] = poses.new_tensor(heights)
    cube.write_root_pose_to_sim_index(root_pose=poses)


def play_as_a_trainer(chunk):
    """What one reset and one chunk change in the process, how often they draw, and where the frames are."""
    import torch
    from isaaclab_newton.renderers import NewtonWarpRenderer

    env, drawn, render = OPEN["env"], [], NewtonWarpRenderer.render
    NewtonWarpRenderer.render = lambda *arguments: drawn.append(render(*arguments))
    try:
        before = _process()
        with torch.inference_mode():
            env.reset([0, 1], [Episode(env.spec.suite, 0, "train", index) for index in (0, 1)])
        frames = env.step([0, 1], np.zeros((2, chunk, 7), np.float32)).observation.images["scene"]
    finally:
        NewtonWarpRenderer.render = render
    return [name for name, value in _process().items() if value != before[name]], len(drawn), str(frames.device)


def stock_step(slot, actions):
    """Isaac Lab's own way: the final observation of the step that ends the episode, and the one that it returns."""
    import torch

    task = _task()
    held, task.cfg.compute_final_obs = vars(task).pop("_reset_idx"), True
    try:
        for action in actions:
            observation, _, terminated, _, extras = task.step(torch.tensor([action] * task.num_envs))
            if terminated[slot]:
                return [each["policy"]["pose"][slot].numpy() for each in (extras["final_obs"], observation)]
        return None
    finally:
        task._reset_idx, task.cfg.compute_final_obs = held, False


def task_facts(sim):
    """What the cfg of a Franka task says, once it has been fitted to `sim`."""
    from isaaclab.utils import validate

    from vla_rl_sims.isaac.launch import load_cfg, use_asset_root

    use_asset_root(sim.assets)
    cfg = load_cfg(sim, 2, "cpu")
    validate(cfg)
    arm, controller = cfg.actions.arm_action, cfg.actions.arm_action.controller
    terms = [term for group in vars(cfg.observations).values() for term in vars(group).values()]
    return {
        "actions": [type(term).__name__ for term in vars(cfg.actions).values()],
        "arm": (controller.command_type, controller.use_relative_mode, arm.scale),
        "fingers": [*cfg.actions.gripper_action.close_command_expr.values()],
        "period": cfg.sim.dt * cfg.decimation,
        "rerenders": cfg.num_rerenders_on_reset,
        "seconds": cfg.episode_length_s,
        "observations": [_name(term.func) for term in terms if hasattr(term, "func")],
        "cameras": {name: each.prim_path for name, each in vars(cfg.scene).items() if hasattr(each, "data_types")},
        "success": (_name(cfg.terminations.success.func), cfg.terminations.success.params),
    }


def spec_without_a_gpu(sim):
    with mock.patch("torch.cuda.is_available", return_value=False):
        return sim.describe()


def has_isaac_sim():
    return importlib.util.find_spec("isaacsim") is not None


def _name(function):
    return function.rpartition(":")[2] if isinstance(function, str) else function.__name__


def _task():
    return OPEN["env"]._batch._task.env


def _process():
    import torch

    return {
        "random": random.getstate(),
        "numpy": (np.random.get_state()[1].tobytes(), np.random.get_state()[2]),
        "torch": torch.get_rng_state().tolist(),
        "cuda": [state.tolist() for state in torch.cuda.get_rng_state_all()] if torch.cuda.is_available() else [],
        "cudnn": torch.backends.cudnn.benchmark,
        "logging": list(logging.getLogger().handlers),
    }
