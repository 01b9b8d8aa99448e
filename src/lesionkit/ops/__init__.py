"""Differentiable operators. Each has a reference implementation in plain PyTorch, a CPU kernel and a Triton kernel."""

from lesionkit.ops._runtime.dispatch import use_definitions as use_definitions
from lesionkit.ops.dynamic_routing import dynamic_routing as dynamic_routing
from lesionkit.ops.dynamic_routing import routing_coefficients as routing_coefficients
from lesionkit.ops.dynamic_routing.reference import squash as squash
from lesionkit.ops.em_routing import em_assignments as em_assignments
from lesionkit.ops.em_routing import em_routing as em_routing
from lesionkit.ops.involution import blended_involution as blended_involution
from lesionkit.ops.involution import involution as involution
from lesionkit.ops.pooled_conv import pooled_conv as pooled_conv
