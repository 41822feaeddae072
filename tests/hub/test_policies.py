"""Each family on the Hub: what it says it will fetch, what it does fetch, and what is known of published names."""

import re
import shutil
from dataclasses import replace

import pytest
import torch

from tests.policies.pi0.scene import CPU, SPEC, act, edit_json, edit_step, load
from vla_rl.config.settings import load_settings
from vla_rl.contracts import InputError
from vla_rl.hub import forget_repositories
from vla_rl.policy.conventions import LIBERO
from vla_rl.training.settings import TrainSettings
from vla_rl_policies.mini import MiniConfig
from vla_rl_policies.mini.config import BASE
from vla_rl_policies.openvla import OFTConfig, OFTL1Config
from vla_rl_policies.pi0 import Pi0Config, Pi05Config
from vla_rl_policies.pi0.checkpoint import TOKENIZER
from vla_rl_policies.smolvla import SmolVLAConfig

pytestmark = pytest.mark.slow

LEROBOT_PI0, LEROBOT_PI05 = "lerobot/pi0_libero_finetuned", "lerobot/pi05_libero_finetuned"
RLINF_PI0, RLINF_PI05 = "RLinf/RLinf-Pi0-LIBERO-Spatial-Object-Goal-SFT", "RLinf/RLinf-Pi05-LIBERO-SFT"
WEIGHTS = re.compile(r"model.*\.safetensors|.*\.pt")
SPATIAL, LONG = (replace(SPEC, suite=suite) for suite in ("libero_spatial", "libero_10"))


@pytest.fixture(scope="module")
def networks(tmp_path_factory):
    """By kind, a checkpoint that LeRobot wrote."""
    from tests.policies.pi0 import upstream

    kinds = ("pi0", "pi05")
    return {kind: upstream.write(tmp_path_factory.mktemp(kind), kind, image_resolution=(224, 224)) for kind in kinds}


@pytest.fixture
def publish(hub, networks, tmp_path):
    """Push a π model in its owner's layout, and the gated tokenizer that it names. Returns the model's commit."""
    from tests.policies.pi0 import openpi_reference

    def push(name, kind):
        folder = tmp_path / name
        if name.startswith("RLinf/"):
            openpi_reference.write(folder, networks[kind], openpi_reference.norm_stats(kind == "pi0", padded=True))
        else:
            shutil.copytree(networks[kind], folder, ignore=shutil.ignore_patterns("tokenizer"))
            with edit_step(folder / "policy_preprocessor.json", "tokenizer_processor") as step:
                step["config"]["tokenizer_name"] = TOKENIZER
                del step["artifacts"]
        tokenizer = {file.name: file.read_bytes() for file in (networks[kind] / "tokenizer").iterdir()}
        hub.push(TOKENIZER, tokenizer | {"model-00001-of-00003.safetensors": b"the VLM's own weights"})
        hub.gate(TOKENIZER, accepted=True)
        return hub.push(name, folder)

    return push


def announced_and_fetched(hub, config, spec):
    """Checks that loading transfers exactly the bytes that were announced. Returns the announcement and the policy."""
    announced = config.downloads(spec)
    assert not [each for each in hub.requests if each.route == "file" and WEIGHTS.fullmatch(each.file)]
    hub.requests.clear()
    policy = config.load(spec, CPU)
    for name in {each.name for each in [*announced, *hub.requests]}:
        repo = hub.repos["model", name]
        fetched = sum(len(repo.commits[repo.refs["main"]][file]) for file in hub.downloaded(name))
        assert fetched == sum(each.nbytes for each in announced if each.name == name)
    assert hub.count("revision") == 0
    forget_repositories()
    assert config.downloads(spec) == ()
    return announced, policy


@pytest.mark.lerobot
def test_pi0_starts_from_lerobots_checkpoint_with_the_quick_starts_chunk_and_steps(hub, publish, networks):
    commit = publish(LEROBOT_PI0, "pi0")
    announced, policy = announced_and_fetched(hub, Pi0Config(), SPEC)
    listed = [(each.what, each.name, each.gated) for each in announced]
    assert listed == [("the checkpoint", LEROBOT_PI0, False), ("the tokenizer", TOKENIZER, True)]
    assert (policy.chunk, policy.denoising_steps, policy.conventions, policy.caveats) == (5, 4, LIBERO, ())
    assert torch.equal(act(policy), act(load(networks["pi0"], denoising_steps=4)))
    assert Pi0Config().resolved(SPEC, policy) == {
        "path": f"{LEROBOT_PI0}@{commit}",
        "tokenizer": f"{TOKENIZER}@{hub.repos['model', TOKENIZER].refs['main']}",
        "chunk": 5,
        "denoising_steps": 4,
        "precision": "float32",
    }
    named = Pi0Config(path=LEROBOT_PI0).load(SPEC, CPU)
    assert (named.chunk, named.denoising_steps) == (10, 5)  # its own
    assert (Pi0Config(chunk=7).pinned(SPEC).chunk, Pi0Config().pinned(LONG).chunk) == (7, 10)


@pytest.mark.lerobot
def test_pi05_starts_from_rlinfs_checkpoint_of_which_nothing_is_assumed(hub, publish):
    publish(RLINF_PI05, "pi05")
    announced, policy = announced_and_fetched(hub, Pi05Config(), SPATIAL)
    assert announced[0].name == RLINF_PI05
    assert (policy.horizon, policy.chunk, policy.denoising_steps, policy.caveats) == (10, 5, 3, ())


@pytest.mark.lerobot
def test_lerobots_pi05_is_known_at_any_revision_to_want_the_padded_prompt(publish, networks):
    commit = publish(LEROBOT_PI05, "pi05")
    expected = act(load(networks["pi05"], kind="pi05", old_lerobot=True))
    assert not torch.equal(expected, act(load(networks["pi05"], kind="pi05")))
    for revision in ("", "@main", f"@{commit}"):
        policy = load(LEROBOT_PI05 + revision, kind="pi05")
        assert torch.equal(act(policy), expected)
        assert not any("assumed" in caveat for caveat in policy.caveats)


@pytest.mark.lerobot
def test_a_published_checkpoint_on_a_suite_that_it_never_saw_is_a_caveat(publish):
    commit = publish(RLINF_PI0, "pi0")
    assert load(f"{RLINF_PI0}@{commit}", SPATIAL).caveats == ()
    [caveat] = load(f"{RLINF_PI0}@{commit}", LONG).caveats
    assert "not trained on libero_10" in caveat and "RLinf/RLinf-Pi0-LIBERO-Long-SFT" in caveat


@pytest.mark.lerobot
def test_no_weights_are_fetched_to_tell_the_kind_nor_before_a_gated_tokenizer_is_refused(hub, publish):
    publish(RLINF_PI0, "pi0")
    hub.gate(TOKENIZER)
    config = load_settings(TrainSettings, [f"policy.path={RLINF_PI0}"]).policy
    assert type(config) is Pi0Config and config.downloads(SPEC)[1].gated
    with pytest.raises(InputError, match=r"gated: accept its terms.*policy\.tokenizer="):
        config.load(SPEC, CPU)
    assert "model.safetensors" not in hub.downloaded(RLINF_PI0)


@pytest.mark.lerobot
@pytest.mark.parametrize("fresh", [False, True])
def test_smolvla_fetches_its_vlms_weights_only_for_a_fresh_expert(hub, tmp_path, fresh):
    from tests.policies.lerobot import upstream

    vlm = upstream.write_vlm(tmp_path / "vlm")
    pinned = f"someone/vlm@{hub.push('someone/vlm', vlm)}"
    folder = upstream.write_smolvla(tmp_path / "smolvla", vlm)
    with edit_json(folder / "config.json") as values:
        values["vlm_model_name"] = "someone/vlm"
    hub.push("someone/smolvla", folder)
    config = SmolVLAConfig(vlm="someone/vlm") if fresh else SmolVLAConfig(path="someone/smolvla")
    _, policy = announced_and_fetched(hub, config, SPEC)
    assert ("model.safetensors" in hub.downloaded("someone/vlm")) == fresh

    settled = replace(config, **config.resolved(SPEC, policy))
    hub.push("someone/vlm", {"config.json": b"{}"})
    forget_repositories()
    assert settled.vlm == pinned
    torch.testing.assert_close(settled.load(SPEC, CPU).state_dict(), policy.state_dict(), atol=0, rtol=0)


@pytest.mark.openvla
@pytest.mark.parametrize(
    ("config", "name"),
    [
        (OFTConfig(), "Haozhan72/Openvla-oft-SFT-libero-goal-traj1"),
        (OFTL1Config(), "moojink/openvla-7b-oft-finetuned-libero-goal"),
    ],
)
def test_openvlas_default_is_announced_and_still_known_at_its_commit(hub, tmp_path, config, name):
    from tests.policies.openvla import upstream

    (folder := tmp_path / "openvla").mkdir()
    (upstream.write(folder, config.kind) / "optimizer.bin").write_bytes(b"never read")
    commit = hub.push(name, folder)
    _, policy = announced_and_fetched(hub, config, SPEC)
    assert config.pinned(SPEC).path == f"{name}@{commit}"
    assert policy.caveats == config.pinned(SPEC).load(SPEC, CPU).caveats == ()
    [caveat] = config.pinned(SPEC).load(SPATIAL, CPU).caveats
    assert "those of libero_goal" in caveat and "not trained on libero_spatial" in caveat
    assert replace(config.pinned(SPEC), statistics="libero_goal").load(SPATIAL, CPU).caveats == ()


def test_a_small_policy_is_announced_whole(hub):
    hub.push("someone/mini", BASE / "mini")
    spec = load_settings(TrainSettings, []).sim.spec()
    [announced], _ = announced_and_fetched(hub, MiniConfig(path="someone/mini"), spec)
    assert announced.nbytes == sum(file.stat().st_size for file in (BASE / "mini").iterdir())
    assert MiniConfig().downloads(spec) == ()
