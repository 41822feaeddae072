"""OpenVLA and OpenVLA-OFT on stock transformers and timm, which are imported only when a model is built."""

from vla_rl_policies.openvla.config import OFTConfig, OFTL1Config, OpenVLAConfig
from vla_rl_policies.openvla.tiny import OFTL1TinyConfig, OFTTinyConfig, OpenVLATinyConfig

__all__ = ["OFTConfig", "OFTL1Config", "OFTL1TinyConfig", "OFTTinyConfig", "OpenVLAConfig", "OpenVLATinyConfig"]
