"""Real LeRobot on the other side of each file."""

import json

import numpy as np
import pytest

import vla_rl
from tests.data import layouts, script
from tests.data.script import read
from tests.toys import ARGUMENTS
from vla_rl.data.lerobot import metadata, writer
from vla_rl.policy.conventions import LIBERO

pytestmark = [pytest.mark.lerobot, pytest.mark.slow]
either = pytest.mark.parametrize("video", [False, True], ids=["images", "video"])


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")


def write_ours(root, video, conventions=LIBERO):
    ours = writer.DatasetWriter(root, script.spec(), conventions, video)
    for number, rows in enumerate(script.LENGTHS):
        more = {"proposed": -script.actions(number, rows), "chunk_starts": np.arange(rows) % 2 == 0}
        more |= dict.fromkeys(("rewards", "env_rewards"), np.ones(rows, np.float32))
        script.record(ours, number, rows=rows + 1, terminated=True, actor="policy", version=0, **more)
    ours.publish()
    return root


def open_theirs(root, **options):
    from lerobot.datasets import LeRobotDataset

    return LeRobotDataset("local/script", root=root, video_backend="pyav", **options)


def assert_reads_the_script(root, video, **keys):
    before, data = script.fingerprint(root), read(root, **keys)
    for demonstration, number in zip(data.episodes, (0, 2, 1), strict=True):
        script.assert_follows_the_script(demonstration, number, script.LENGTHS[number], lossy=video)
        assert set(demonstration.low_dim.instructions) == {script.TEXTS[number]}
    assert script.fingerprint(root) == before


@either
def test_lerobot_reads_the_numbers_that_we_write(tmp_path, video, monkeypatch):
    monkeypatch.setattr(metadata, "FILES_PER_CHUNK", 2)
    root = write_ours(tmp_path / "data", video)
    assert len(list(root.glob("data/*"))) == 2
    theirs = open_theirs(root, delta_timestamps={"action": [0.0, 0.05]})
    places = [(number, time, rows) for number, rows in enumerate(script.LENGTHS) for time in range(rows)]
    assert len(theirs) == len(places)
    assert (
        theirs.meta.names["action"][-1] == "gripper" and theirs.meta.names["observation.state"][3] == "eef_axis_angle.0"
    )
    for index, (number, time, rows) in enumerate(places):
        item = theirs[index]
        assert item["task"] == script.TEXTS[number] and bool(item["next.success"]) == (time == rows - 1)
        assert np.array_equal(item["action"], script.actions(number, rows)[[time, min(time + 1, rows - 1)]])
        assert np.array_equal(item["proposed_action"], -script.actions(number, rows)[time])
        assert bool(item["chunk_start"]) == (time % 2 == 0) and item["next.reward"] == 1
        np.testing.assert_allclose(item["observation.state"], script.state_vectors(number, rows)[time], atol=1e-6)
        for role, key in layouts.KEYS.items():
            errors = 255 * item[key].permute(1, 2, 0).numpy() - script.frames(number, rows, role)[time, :, ::-1]
            assert np.abs(errors).mean() < (4 if video else 1e-4)
    assert_reads_the_script(root, video)


@either
def test_lerobot_reads_a_journal_after_every_episode(tmp_path, video, monkeypatch):
    monkeypatch.setattr(writer, "_EPISODES_PER_LISTING", 2)
    for number, rows in enumerate(script.LENGTHS):
        ours = writer.DatasetWriter(tmp_path / "data", script.spec("robot"), LIBERO, video)
        script.record(ours, number, number != 1, rows + 1)
        theirs = open_theirs(tmp_path / "data")
        assert (theirs.num_episodes, len(theirs)) == (number + 1, sum(script.LENGTHS[: number + 1]))
        for time in range(rows):
            item = theirs[len(theirs) - rows + time]
            assert item["task"] == script.TEXTS[number] and bool(item["intervened"]) == (time == 1)
            assert bool(item["next.success"]) == (time == rows - 1 and number != 1)
            assert np.array_equal(item["action"], script.actions(number, rows)[time])
            assert 255 * item[layouts.KEYS["scene"]][0, -1, 0] == pytest.approx(30 + 25 * time, abs=4)


def test_lerobot_opens_a_run_in_a_simulator_and_sees_only_actions_that_were_taken(tmp_path):
    brief = "algo.iterations=1", "algo.episodes=4", "eval.episodes=1", "eval.videos=0", "val.episodes=1"
    run = vla_rl.train(*ARGUMENTS, *brief, "run.record_gib=1", f"run.dir={tmp_path / 'run'}")
    theirs = open_theirs(run.dir / "recorded")
    assert (theirs.num_episodes, len(theirs)) == (4, run.env_steps)
    for item in theirs:  # the toy's frames count its actions
        assert 255 * item["observation.images.scene"][0, 0, 0] == pytest.approx(int(item["frame_index"]))


def test_lerobot_opens_a_killed_recording_as_far_as_it_was_indexed(tmp_path):
    ours = writer.DatasetWriter(tmp_path / "data", script.spec(), LIBERO, video=False)
    for number in range(3):
        script.record(ours, number)
    theirs = open_theirs(ours.root, episodes=[0])
    assert theirs.meta.total_episodes == 1 and len(theirs) == script.LENGTHS[0] - 1


def test_our_statistics_are_those_of_the_data(tmp_path):
    statistics = open_theirs(write_ours(tmp_path / "data", video=False)).meta.stats
    episodes = list(enumerate(script.LENGTHS))
    pixels = np.concatenate([script.frames(*each, "wrist") for each in episodes]).reshape(-1, 3) / 255
    actions = np.concatenate([script.actions(*each) for each in episodes])
    for key, values, shape in (("action", actions, (7,)), (layouts.KEYS["wrist"], pixels, (3, 1, 1))):
        expected = {name: getattr(values, name)(axis=0) for name in ("min", "max", "mean", "std")}
        expected |= {f"q{share:02d}": np.percentile(values, share, axis=0) for share in (1, 10, 50, 90, 99)}
        for name, numbers in expected.items():
            np.testing.assert_allclose(statistics[key][name], numbers.reshape(shape), atol=1e-6, err_msg=name)
        assert statistics[key]["count"].tolist() == [18]


def test_a_lerobot_policy_trains_on_what_we_write_and_takes_no_stray_input(tmp_path):
    import torch
    from lerobot.policies.act.configuration_act import ACTConfig
    from lerobot.policies.factory import make_policy, make_pre_post_processors

    dataset = open_theirs(write_ours(tmp_path / "data", video=False), delta_timestamps={"action": [0.0, 0.05]})
    sizes = {"dim_model": 16, "n_heads": 2, "dim_feedforward": 16, "n_encoder_layers": 1, "use_vae": False}
    config = ACTConfig(chunk_size=2, n_action_steps=2, pretrained_backbone_weights=None, device="cpu", **sizes)
    policy = make_policy(config, ds_meta=dataset.meta)
    assert set(config.input_features) == {"observation.state", *layouts.KEYS.values()}
    assert set(config.output_features) == {"action"}
    preprocess, _ = make_pre_post_processors(config, dataset_stats=dataset.meta.stats)
    loss, _ = policy(preprocess(next(iter(torch.utils.data.DataLoader(dataset, batch_size=2)))))
    assert loss.requires_grad and 0 < loss.item() < 10


@either
def test_we_read_what_lerobot_writes(tmp_path, video):
    from lerobot.datasets import LeRobotDataset

    features = layouts.lerobot_features(video) | {"next.success": {"dtype": "bool", "shape": (1,), "names": None}}
    theirs = LeRobotDataset.create("local/script", 20, features, root=tmp_path / "data", use_videos=video)
    for number, (rows, text) in enumerate(zip(script.LENGTHS, script.TEXTS, strict=True)):
        columns = {key: script.frames(number, rows, role)[:, :, ::-1].copy() for role, key in layouts.KEYS.items()}
        columns |= {"observation.state": script.state_vectors(number, rows), "action": script.actions(number, rows)}
        columns["next.success"] = (np.arange(rows) == (rows - 1 if number else -1))[:, None]
        for time in range(rows):
            theirs.add_frame({key: values[time] for key, values in columns.items()} | {"task": text})
        theirs.save_episode(parallel_encoding=False)
    theirs.finalize()
    assert len(list(theirs.root.glob("videos/*/*/*.mp4"))) == 2 * video, "the episodes share their files"
    assert_reads_the_script(theirs.root, video, conventions="libero")
    assert [each.success for each in read(theirs.root, conventions="libero").episodes] == [False, True, True]


@either
def test_lerobots_converter_accepts_our_version_2_fixture_and_we_read_its_result(tmp_path, video):
    from lerobot.scripts.convert_dataset_v21_to_v30 import convert_dataset

    root = layouts.lerobot_v2(tmp_path / "data", video=video)
    convert_dataset("local/script", root=root, push_to_hub=False)
    assert json.loads((root / "meta/info.json").read_text())["codebase_version"] == "v3.0"
    assert_reads_the_script(root, video, conventions="libero")


def test_a_copy_that_lerobots_tools_have_edited_is_read_by_the_originals_conventions(tmp_path):
    from lerobot.datasets.dataset_tools import delete_episodes

    root = write_ours(tmp_path / "data", video=True)
    edited = delete_episodes(open_theirs(root), [0], tmp_path / "edited", "local/edited").root
    data = read(edited, conventions=str(root / "meta/conventions.json"))
    for demonstration, number in zip(data.episodes, (1, 2), strict=True):
        script.assert_follows_the_script(demonstration, number, script.LENGTHS[number], lossy=True)
