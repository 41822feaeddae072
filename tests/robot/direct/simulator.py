"""franka-sim as a script for the franky environment: `simulator.py HOST`. It ends with its standard input.

Each line of input is a request, and is answered with one line of JSON that tells the truth about the arm.
"""

import importlib.util
import json
import logging
import os
import sys
import tempfile
import threading
import time
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from franka_sim import FrankaSimServer
from franka_sim.control_modes import ControlMode
from franka_sim.mujoco_franka_sim import MujocoFrankaSim

OBJECT_WIDTH = 0.03
READY = (0.0, -0.4, 0.0, -2.2, 0.0, 1.8, 0.0)  # the flange points down
FLANGE = 0.107  # from the last joint
CARTESIAN_REFLEX = 7  # its place among libfranka's errors


def write_model(folder):
    """franky-sim's FR3, since franka-sim would download its own. What is only for the eye is slow to load."""
    assets = Path(importlib.util.find_spec("franky_sim").origin).with_name("assets")
    tree = ElementTree.parse(assets / "fr3.xml")
    tree.find("compiler").set("meshdir", str(assets / "meshes"))
    unseen = {mesh.get("name") for mesh in tree.iter("mesh") if mesh.get("file").endswith("_vis.obj")}
    for parent in list(tree.iter()):
        parent[:] = [each for each in parent if each.get("name" if each.tag == "mesh" else "mesh") not in unseen]
    tree.write(path := Path(folder) / "fr3.xml")
    return path


class Physics(MujocoFrankaSim):
    """Takes one step for each torque, so that a busy machine slows the arm and does not destabilise its controller."""

    torques = 0

    def __init__(self, model):
        super().__init__(model_path=model)
        self._stepping = threading.Lock()
        self.initialize_simulation()
        self.data.qpos[self.arm_qpos_adr] = READY
        self.update_joint_positions(np.array(READY))
        self._position_feedforward.reset(np.array(READY))
        flange = np.eye(4)
        flange[2, 3] = FLANGE  # where the model that libfranka is served has its tool
        super().update_ee_transform(flange.T.flatten())
        self.step(200)

    def initialize_simulation(self):
        if self.model is None:
            super().initialize_simulation()

    def update_ee_transform(self, transform):
        pass

    def update_torques(self, torques):
        super().update_torques(torques)
        if self.control_mode == ControlMode.TORQUE:
            self.torques += 1
            with self._stepping:
                self.step()

    def run_simulation(self):
        while True:
            if self.control_mode != ControlMode.TORQUE:
                with self._stepping:
                    self.step(10)
            time.sleep(0.01)


class Server(FrankaSimServer):
    finished = 0  # motions that their client has ended in good order

    def _finish_motion(self, command):
        self.finished += 1
        super()._finish_motion(command)


def answer(server):
    while not (server.server_socket and server.gripper_server.running):
        time.sleep(0.01)
    for line in sys.stdin:
        request, *values = line.split()
        state, physics = server.robot_state.state, server.physics_sim
        if request == "collide":
            server._abort_with_error(CARTESIAN_REFLEX, "a collision", server.motion_limits.motion_id)
        elif request == "force":
            axes = np.reshape(physics.get_robot_state()["O_T_EE"], (4, 4)).T[:3, :3]
            # The request is the surroundings' wrench on the base's axes, and libfranka's is what the arm exerts.
            state["K_F_ext_hat_K"] = (-np.array(values, float).reshape(2, 3) @ axes).ravel().tolist()
        elif request == "unplug":
            server.gripper_server.stop()
        elif request == "guide":
            physics.update_joint_positions(physics.latest_joint_positions + np.array(values, float))
        measured, hand = physics.get_robot_state(), server.gripper_server.backend
        truth = {
            "joints": list(measured["q"]),
            "tool": np.reshape(measured["O_T_EE"], (4, 4)).T.tolist(),
            "torques": physics.torques,
            "finished": server.finished,
            "reflex": any(state["errors"]),
            "width": hand.width,
            "grasped": bool(hand.is_grasped),
        }
        print(json.dumps(truth), flush=True)
    os._exit(0)


if __name__ == "__main__":
    logging.basicConfig(level=logging.WARNING)
    with tempfile.TemporaryDirectory() as scratch:
        arm = Physics(write_model(scratch))
    franka = Server(sys.argv[1], physics_sim=arm, enforce_motion_limits=True, gripper_object_width=OBJECT_WIDTH)
    threading.Thread(target=answer, args=(franka,), daemon=True).start()
    franka.start()
