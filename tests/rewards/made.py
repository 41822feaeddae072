"""Classifiers and labels whose right answers are known."""

import numpy as np
import torch
from PIL import Image

from vla_rl.contracts import Observation
from vla_rl.rewards.classifier import Classifier, ClassifierInputs, ClassifierNetwork
from vla_rl.rewards.labels import Labelled

LINE = ClassifierInputs(["scene"], 16, {"x": 1}, ["go right", "go on"])


def beyond(x, inputs=LINE):
    """A real network whose logit is max(position, 0) - x, so that it accepts a point beyond `x`."""
    network = ClassifierNetwork(inputs).eval()
    first, second, last = network.head[::2]
    with torch.no_grad():
        for parameter in network.head.parameters():
            parameter.zero_()
        first.weight[0, -network.tasks.embedding_dim - 1] = second.weight[0, 0] = last.weight[0, 0] = 1.0
        last.bias[0] = -x
    return Classifier(inputs, network)


def labelled(success, name="", instruction="go right", is_episode=True):
    """The position is the frame's number, plus 100 where it shows success."""
    success = np.array(success, bool)
    x = np.arange(len(success)) + 100.0 * success
    images = {"scene": np.zeros((len(success), 16, 16, 3), np.uint8)}
    return Labelled(name, Observation(images, {"x": x[:, None]}, (instruction,) * len(success)), success, is_episode)


def picture(path, colour=(0, 0, 0), size=(20, 16)):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size, colour).save(path)
