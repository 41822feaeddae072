"""OpenVLA and OpenVLA-OFT on unmodified transformers and timm, which are imported only when a model is built."""

from vla_rl_policies.openvla.config import (
    OFTConfig,
    OFTL1Config,
    OFTL1TinyConfig,
    OFTTinyConfig,
    OpenVLAConfig,
    OpenVLATinyConfig,
)

__all__ = ["OFTConfig", "OFTL1Config", "OFTL1TinyConfig", "OFTTinyConfig", "OpenVLAConfig", "OpenVLATinyConfig"]
