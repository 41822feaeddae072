"""The real Hub client, against a stand-in server."""

import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save

from vla_rl.contracts import InputError
from vla_rl.contracts.env import Download
from vla_rl.hub import WAITS_S, forget_repositories, open_repository
from vla_rl.policy.folder import find_folder, list_files, policy_kind

NAME = "someone/policy"
FIRST = {"config.json": b"first", "model.safetensors": b"first weights"}
SECOND = {"config.json": b"second", "model.safetensors": b"second weights"}


@pytest.fixture(autouse=True)
def waits(monkeypatch):
    """The seconds that would have been slept."""
    slept = []
    monkeypatch.setattr("vla_rl.hub.time", SimpleNamespace(sleep=slept.append))
    return slept


def read(reference, file):
    return (find_folder(reference, [file]) / file).read_bytes()


def refused(message):
    return pytest.raises(InputError, match=message)


def test_every_file_comes_from_one_commit_and_one_listing(hub):
    commit = hub.push(NAME, FIRST)
    assert read(NAME, "config.json") == b"first"
    hub.push(NAME, SECOND)
    assert read(NAME, "model.safetensors") == read(f"{NAME}@{commit}", "model.safetensors") == b"first weights"
    assert sorted(list_files(NAME)) == sorted(FIRST)
    assert (hub.count("revision"), hub.count("tree"), hub.count("file")) == (1, 1, 2)
    forget_repositories()
    assert read(NAME, "model.safetensors") == b"second weights"


def test_a_cached_checkpoint_costs_one_request(hub):
    hub.push(NAME, FIRST)
    find_folder(NAME)
    forget_repositories()
    hub.requests.clear()
    assert read(NAME, "config.json") == b"first" and len(list_files(NAME)) == 2
    assert len(hub.requests) == 1


@pytest.mark.parametrize("tag", ["v1.0", "refs/pr/3"])
def test_a_tag_or_a_commit_may_follow_the_name(hub, tag):
    commit = hub.push(NAME, FIRST, tag=tag)
    hub.push(NAME, SECOND)
    assert read(f"{NAME}@{tag}", "config.json") == read(f"{NAME}@{commit}", "config.json") == b"first"
    assert open_repository(f"{NAME}@{tag}").pinned == f"{NAME}@{commit}"
    assert read(NAME, "config.json") == b"second"


def test_a_long_listing_is_read_to_its_last_page(hub):
    files = {f"data/{number}.json": b"{}" for number in range(45)}
    hub.push(NAME, files, kind="dataset")
    assert set(open_repository(NAME, kind="dataset").sizes) == set(files)


@pytest.mark.parametrize("fault", [500, 503, 429, "drop"])
@pytest.mark.parametrize("earlier", range(3), ids=["the commit", "the listing", "the header"])
def test_a_passing_error_is_retried(hub, waits, fault, earlier):
    hub.push(NAME, {"model.safetensors": save({"paligemma_with_expert.weight": torch.zeros(1)})})
    hub.faults = [None] * earlier + [fault, fault]
    assert policy_kind(NAME) == "pi05"
    assert waits == list(WAITS_S[:2]) and not hub.downloaded(NAME)


@pytest.mark.parametrize("headers", [{"Retry-After": "40"}, {"RateLimit": '"api";r=0;t=40'}])
def test_a_rate_limit_is_waited_out_aloud(hub, waits, capsys, headers):
    hub.push(NAME, FIRST)
    hub.faults = [(429, headers)]
    assert read(NAME, "config.json") == b"first"
    assert waits == [40] and "Waiting 40 s" in capsys.readouterr().err


def test_a_lasting_error_is_named(hub, waits):
    hub.push(NAME, FIRST)
    hub.faults = [503] * 20
    with refused("did not provide it. It answered with the error 503. Try again later"):
        find_folder(NAME)
    assert waits == list(WAITS_S)


@pytest.mark.parametrize("fault", [503, (429, {"Retry-After": "200"}), "drop", "hang"])
def test_the_cache_soon_stands_in_for_a_failing_hub(hub, waits, monkeypatch, fault):
    hub.push(NAME, FIRST)
    find_folder(NAME)
    forget_repositories()
    if fault == "hang":
        monkeypatch.setattr("vla_rl.hub.DEADLINE_S", 0.2)
    hub.faults = [fault] * 20
    assert read(NAME, "model.safetensors") == b"first weights"
    assert sum(waits) < 2


def test_offline_a_partial_cache_does_not_pass_for_the_whole(hub, monkeypatch):
    hub.push(NAME, {"config.json": b'{"model_type": "openvla"}', "action_head--1_checkpoint.pt": b"weights"})
    assert policy_kind(NAME) == "openvla_oft_l1"
    forget_repositories()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert policy_kind(NAME) == "openvla_oft_l1"
    with refused(r"action_head--1_checkpoint\.pt of someone/policy is not downloaded.*HF_HUB_OFFLINE"):
        find_folder(NAME)


def test_a_cache_that_keeps_no_listing_still_serves_offline(hub, monkeypatch):
    hub.push(NAME, FIRST)
    shutil.rmtree(find_folder(NAME).parents[1] / "trees")
    forget_repositories()
    monkeypatch.setattr("huggingface_hub._tree_cache._IN_MEMORY_TREE_CACHE", {})
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert sorted(list_files(NAME)) == sorted(FIRST) and read(NAME, "config.json") == b"first"


def test_each_refusal_has_its_own_advice_and_is_not_retried(hub, waits):
    hub.push(NAME, FIRST)
    with refused("no model of that name. Check the spelling; if it is private, run `hf auth login`"):
        find_folder("someone/polcy")
    with refused("someone/policy has no such revision"):
        find_folder(f"{NAME}@v9")
    hub.push(NAME, FIRST, kind="dataset")
    hub.gate(NAME, "dataset")
    with refused(r"gated: accept its terms at http://[^ ]+/datasets/someone/policy, and run `hf auth login`"):
        open_repository(NAME, kind="dataset").fetch()
    assert not waits


@pytest.mark.parametrize("accepted", [False, True])
def test_downloads_come_from_the_listing_and_leave_out_what_is_cached(hub, accepted):
    hub.push(NAME, FIRST)
    hub.gate(NAME, accepted=accepted)
    repository = open_repository(NAME)
    assert repository.downloads("it") == (Download("it", NAME, len(b"first" + b"first weights"), gated=True),)
    assert not hub.downloaded(NAME)
    hub.gate(NAME, accepted=True)
    repository.fetch(["*.json"])
    assert repository.downloads("it")[0].nbytes == len(b"first weights")
    assert repository.downloads("it", ["*.json"]) == ()
