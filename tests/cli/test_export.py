import shutil

import pytest
import torch
from safetensors.torch import load_file

import vla_rl
from vla_rl.policy.trained_in import write_trained_in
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
    with pytest.raises(vla_rl.RunError, match=r"differ by 0\.01"):
        vla_rl.export(f"policy.path={BASE / 'mini'}", f"run.dir={tmp_path / 'out'}")
    assert not list(tmp_path.iterdir())


def test_no_policy_and_an_occupied_folder_are_refused(tmp_path):
    with pytest.raises(vla_rl.InputError, match="the policy to export"):
        vla_rl.export(f"run.dir={tmp_path}")
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(vla_rl.InputError, match="is in use"):
        vla_rl.export(f"policy.path={BASE / 'mini'}", f"run.dir={tmp_path}")
    assert (tmp_path / "notes").read_text() == "mine"
