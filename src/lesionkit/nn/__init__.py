"""Layers and losses that work in any training loop."""

from lesionkit.nn.attention import BAM, CBAM, GAM, ChannelAttention, PositionAttention, SqueezeExcite, TripletAttention
from lesionkit.nn.capsules import ClassCapsules, PrimaryCapsules, capsule_lengths
from lesionkit.nn.contrast import Contrast
from lesionkit.nn.involution import AST, ASX, Involution2d
from lesionkit.nn.losses import IoULoss, MarginLoss
from lesionkit.nn.matrix_capsules import (
    CapsuleNorm,
    ClassMatrixCapsules,
    ConvCapsules,
    PrimaryMatrixCapsules,
    SpreadLoss,
)
from lesionkit.nn.pooling import BilinearClassifier, GridMaxPool
from lesionkit.nn.reconstruction import ReconstructionDecoder
from lesionkit.nn.selective import DSC_AM, DSC_BM, SC_AM, SC_BM, SelectiveKernel

__all__ = [
    "AST",
    "ASX",
    "BAM",
    "CBAM",
    "DSC_AM",
    "DSC_BM",
    "GAM",
    "SC_AM",
    "SC_BM",
    "BilinearClassifier",
    "CapsuleNorm",
    "ChannelAttention",
    "ClassCapsules",
    "ClassMatrixCapsules",
    "Contrast",
    "ConvCapsules",
    "GridMaxPool",
    "Involution2d",
    "IoULoss",
    "MarginLoss",
    "PositionAttention",
    "PrimaryCapsules",
    "PrimaryMatrixCapsules",
    "ReconstructionDecoder",
    "SelectiveKernel",
    "SpreadLoss",
    "SqueezeExcite",
    "TripletAttention",
    "capsule_lengths",
]
