"""Our batched, padded and cached passes against the plain ones of `upstream`, from raw LIBERO observations."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.policies.openvla.scene import act, head_output, load
from tests.policies.pi0.raw import INSTRUCTIONS, raw_observation
from tests.policies.pi0.scene import SPEC, observation

pytestmark = [pytest.mark.openvla, pytest.mark.slow]

ACTION_IDS = torch.arange(31999, 31743, -1)  # of our tokens 0 to 255
MODES = [("openvla", None), *((k, a) for k in ("openvla_oft", "openvla_oft_l1") for a in ("causal", "bidirectional"))]


def close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


@pytest.mark.parametrize("train", ["expert", "lora", "full"])
@torch.no_grad()
def test_cached_decoding_equals_a_full_pass_for_each_token(upstream, published, train):
    policy, model = load("openvla", published["openvla"], train=train), upstream.Model(published["openvla"])
    context = policy.condition(policy.encode(observation()))
    noise = torch.randn(3, 1, 7, 256, generator=torch.Generator().manual_seed(0))
    tokens, logits = policy.generate(context, noise)
    actions = policy.to_env(policy.from_tokens(tokens), context)
    for row, instruction in enumerate(INSTRUCTIONS):
        ids = []
        for step in range(7):
            expected = model.next_logits(raw_observation(), row, instruction, ids)[-1, ACTION_IDS]
            close(logits[row, 0, step], expected)
            ids.append(int(ACTION_IDS[(expected + noise[row, 0, step]).argmax()]))
        np.testing.assert_allclose(actions[row, 0], upstream.for_libero(upstream.decode(ids)), atol=1e-6)
    close(policy(context, tokens), logits)


@pytest.mark.parametrize(("kind", "attention"), MODES[1:])
@torch.no_grad()
def test_parallel_decoding_equals_a_plain_pass(upstream, published, kind, attention):
    policy, model = load(kind, published[kind], attention=attention), upstream.Model(published[kind])
    outputs, actions = head_output(policy), act(policy)
    for row, instruction in enumerate(INSTRUCTIONS):
        expected = model.parallel(raw_observation(), row, instruction, attention)
        if kind == "openvla_oft":
            close(outputs[row].flatten(0, 1), expected[:, ACTION_IDS])
            normalised = upstream.decode(ACTION_IDS[expected[:, ACTION_IDS].argmax(1)]).reshape(8, 7)
        else:
            close(outputs[row], expected)
            normalised = expected.numpy()
        np.testing.assert_allclose(actions[row], upstream.for_libero(normalised), atol=1e-4)


@pytest.mark.parametrize(("kind", "attention"), MODES)
@torch.no_grad()
def test_left_padding_changes_nothing(published, kind, attention):
    settings = {"attention": attention} if attention else {}
    padded = load(kind, published[kind], train="lora", **settings)
    unpadded = load(kind, published[kind], replace(SPEC, tasks=SPEC.tasks[2:]), train="lora", **settings)
    alone = observation().take([2])
    assert unpadded.encode(alone).valid.all()
    assert not padded.encode(alone).valid.all()
    close(head_output(padded)[2:], head_output(unpadded, alone))
    features = [each.features(each.condition(each.encode(alone))) for each in (padded, unpadded)]
    close(*features)


@torch.no_grad()
def test_the_attention_mode_matters_and_defaults_to_ofts(published):
    outputs = {mode: head_output(load("openvla_oft", published["openvla"], attention=mode)) for _, mode in MODES[:3]}
    assert torch.equal(outputs[None], outputs["bidirectional"])
    assert (outputs["causal"] - outputs["bidirectional"]).abs().max() > 0.1


@torch.no_grad()
def test_an_instruction_may_have_capitals_or_be_longer_than_any_task(upstream, published):
    text = "Put BOTH the alphabet soup and the tomato sauce in the basket"
    policy = load("openvla_oft_l1", published["openvla_oft_l1"])
    expected = upstream.Model(published["openvla_oft_l1"]).parallel(raw_observation(), 0, text, "bidirectional")
    close(head_output(policy, replace(observation(), instructions=(text, *INSTRUCTIONS[1:])))[0], expected)


@torch.no_grad()
def test_decoding_only_multiplies_the_kept_keys_and_values_and_never_copies_them(published):
    policy = load("openvla", published["openvla"], train="expert")
    context = policy.encode(observation())
    kept, readers = {each.untyped_storage().data_ptr() for each in (context.keys, context.values)}, set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), options=None):
            flat = [each for given in arguments for each in (given if isinstance(given, list) else [given])]
            if not operator.is_view and any(
                torch.is_tensor(t) and t.untyped_storage().data_ptr() in kept for t in flat
            ):
                readers.add(operator.overloadpacket.__name__)
            return operator(*arguments, **(options or {}))

    with Watch():
        policy(context, policy.generate(context, torch.zeros(3, 1, 7, 256))[0])
    assert readers == {"baddbmm", "bmm"}
