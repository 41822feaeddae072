import errno
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import vla_rl
from tests.policies.robots import CPU, STARTS, families, joints, robot
from vla_rl.policy.trained_in import write_trained_in
from vla_rl_policies.lora import base_weights
from vla_rl_policies.mini.config import BASE
from vla_rl_policies.mini.policy import MiniPolicy
from vla_rl_sims.tabletop import TabletopConfig


@pytest.mark.parametrize("kind", ["mini", "mini_diffusion", "mini_token"])
def test_an_export_holds_the_same_weights_and_can_be_exported_again(kind, tmp_path):
    first = vla_rl.export(f"policy.path={BASE / kind}", f"run.dir={tmp_path / 'it is one'}")
    second = vla_rl.export(f"policy.path={first}", f"run.dir={tmp_path / 'two'}")
    torch.testing.assert_close(
        *(load_file(each / "model.safetensors") for each in (second, BASE / kind)), atol=0, rtol=0
    )


def test_a_saved_policy_is_opened_for_the_environment_that_it_was_trained_in(tmp_path):
    saved = shutil.copytree(BASE / "mini", tmp_path / "policy")
    write_trained_in(saved, TabletopConfig(suite="stack").spec())
    exported = vla_rl.export(f"policy.path={saved}", "sim.image_size=32", f"run.dir={tmp_path / 'out'}")
    assert '"suite": "stack"' in (exported / "vla_rl_env.json").read_text()


def test_an_export_that_acts_differently_is_not_kept(tmp_path, monkeypatch):
    def spoil(self, folder):
        self.action_mean += 0.01
        self.save(folder)

    monkeypatch.setattr(MiniPolicy, "export", spoil)
    with pytest.raises(vla_rl.RunError, match=r"differ by 0\.0\d+ of their scale"):
        vla_rl.export(f"policy.path={BASE / 'mini'}", f"run.dir={tmp_path / 'out'}")
    assert not list(tmp_path.iterdir())


def test_no_policy_and_an_occupied_folder_are_refused(tmp_path):
    with pytest.raises(vla_rl.InputError, match="the policy to export"):
        vla_rl.export(f"run.dir={tmp_path}")
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(vla_rl.InputError, match="is in use"):
        vla_rl.export(f"policy.path={BASE / 'mini'}", f"run.dir={tmp_path}")
    assert (tmp_path / "notes").read_text() == "mine"


def test_a_folder_that_cannot_be_renamed_is_filled_and_a_failure_leaves_it_as_it_was(tmp_path, monkeypatch):
    volume, rename = tmp_path / "volume", Path.rename
    (volume / "lost+found").mkdir(parents=True)

    def as_for_a_mount_point(self, target):
        if volume in (self, Path(target)):
            raise OSError(errno.EBUSY, "Device or resource busy")
        return rename(self, target)

    monkeypatch.setattr(Path, "rename", as_for_a_mount_point)
    with monkeypatch.context() as patch, pytest.raises(vla_rl.InputError):
        patch.setattr(MiniPolicy, "export", lambda self, folder: None)
        vla_rl.export(f"policy.path={BASE / 'mini'}", f"run.dir={volume}")
    assert [each.name for each in volume.iterdir()] == ["lost+found"]
    vla_rl.export(f"policy.path={BASE / 'mini'}", f"run.dir={volume}")
    names = {"lost+found", "model.safetensors", "vla_rl.json", "vla_rl_env.json"}
    assert {each.name for each in tmp_path.rglob("*")} == {"volume", *names}


@pytest.mark.parametrize("family", families("pi0", "smolvla", "openvla_oft_l1"))
def test_an_update_too_small_for_bfloat16_is_kept_and_its_loss_is_noticed(family, tmp_path, monkeypatch, capsys):
    spec, generator = robot(joints(3)), torch.Generator().manual_seed(0)
    policy = STARTS[family](train="lora", precision="bfloat16").load(spec, CPU)
    for name, weight in policy.trainable().items():
        if "lora_B" in name:
            weight.data.normal_(std=1e-4, generator=generator)
    (saved := tmp_path / "policy").mkdir()
    policy.save(saved)
    write_trained_in(saved, spec)

    exported = vla_rl.export(f"policy.path={saved}", f"run.dir={tmp_path / 'kept'}")
    assert "scene camera, mirror it left to right" in " ".join("".join(capsys.readouterr()).split())
    merged = STARTS[family](path=str(exported), train="expert").load(spec, CPU).network
    for name, layer in policy.network.named_modules():
        if hasattr(layer, "lora_A"):
            update = layer.lora_B["default"].weight @ layer.lora_A["default"].weight
            found = merged.get_parameter(f"{name}.weight") - layer.base_layer.weight.float()
            assert (found - update).norm() < 0.01 * update.norm()

    module = "openvla" if family.startswith("openvla") else "lerobot"
    monkeypatch.setattr(f"vla_rl_policies.{module}.policy.merged_weights", lambda model: base_weights(model).items())
    with pytest.raises(vla_rl.RunError, match="Its adapters change them by"):
        vla_rl.export(f"policy.path={saved}", f"run.dir={tmp_path / 'lost'}")
