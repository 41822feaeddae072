"""The parity tests prove something only if the libraries that they run are the published ones."""

import base64
import hashlib
from importlib import metadata

import pytest


@pytest.mark.lerobot
@pytest.mark.openvla
@pytest.mark.parametrize("name", ["transformers", "lerobot", "diffusers", "timm", "peft"])
def test_the_installed_source_is_that_of_the_wheel(name):
    sources = [file for file in metadata.files(name) if file.suffix == ".py" and file.hash]
    assert sources
    for file in sources:
        digest = hashlib.new(file.hash.mode, file.read_binary()).digest()
        assert base64.urlsafe_b64encode(digest).rstrip(b"=").decode() == file.hash.value, file
