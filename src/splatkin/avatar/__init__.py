"""The avatar: skinned splats with pose-dependent correctives, their initial sampling, and the .avatar file."""

from splatkin.avatar.model import Avatar, PosedSplats
from splatkin.avatar.retarget import Retarget

__all__ = ["Avatar", "PosedSplats", "Retarget"]
