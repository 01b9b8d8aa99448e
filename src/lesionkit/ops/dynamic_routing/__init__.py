"""Dynamic routing: each child capsule is coupled to the parent capsules that agree with its votes."""

from torch import Tensor

from lesionkit.ops._runtime.dispatch import Operator
from lesionkit.ops.dynamic_routing import cpu, reference, triton

DYNAMIC_ROUTING = Operator(reference.dynamic_routing, cpu.dynamic_routing, triton.DynamicRouting(), cpu.can_use_kernel)


def dynamic_routing(u: Tensor, weight: Tensor, iterations: int = 3) -> Tensor:
    """Route I child capsules to J parent capsules by agreement (Sabour et al., 2017).

    Child i votes `u[i] @ weight[j,i]` for parent j. In each iteration, a child's coupling coefficients are the softmax
    of its logits, a parent is the squashed sum of its weighted votes, and a logit increases by the dot product of vote
    and parent. Gradients flow through all iterations, images are independent, and sums accumulate in at least float32.

    Args:
        u: Child capsules `[B,I,d]`.
        weight: Transformation matrices `[J,I,d,D]`.
        iterations: Number of routing iterations.

    Returns:
        Parent capsules `[B,J,D]`, in the promoted dtype of `u` and `weight`.

    Raises:
        LesionkitError: If a shape, dtype or device is invalid, or `iterations` is below 1.
    """
    reference.check_inputs(u, weight, iterations)
    return DYNAMIC_ROUTING.run((u, weight), iterations)


def routing_coefficients(u: Tensor, weight: Tensor, iterations: int = 3) -> Tensor:
    """Compute the coupling coefficients of the last iteration of `dynamic_routing`.

    Args:
        u: Child capsules `[B,I,d]`.
        weight: Transformation matrices `[J,I,d,D]`.
        iterations: Number of routing iterations.

    Returns:
        Coupling coefficients `[B,I,J]`, which sum to 1 over J.
    """
    reference.check_inputs(u, weight, iterations)
    return reference.compute_routing(u, weight, iterations)[1]
