"""Batch normalization in training mode, fused with ReLU.

On channels-last maps the CPU kernel makes half as many passes over memory as the two layers, and uses all SIMD lanes
for any channel count.
"""

from lesionkit.ops._runtime.dispatch import Operator
from lesionkit.ops.norm_relu import cpu, reference

NORM_RELU = Operator(reference.norm_relu, cpu.norm_relu, can_use_cpu_kernel=cpu.can_use_kernel)
