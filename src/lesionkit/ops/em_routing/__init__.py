"""EM routing: each parent capsule is a Gaussian fitted to its children's votes, and is active if they agree."""

from torch import Tensor

from lesionkit.errors import LesionkitError
from lesionkit.ops._runtime.checks import check_floats
from lesionkit.ops._runtime.dispatch import Operator
from lesionkit.ops.em_routing import cpu, reference, triton

EM_ROUTING = Operator(reference.em_routing, cpu.em_routing, triton.EmRouting())


def em_routing(
    pose: Tensor,
    activation: Tensor,
    weight: Tensor,
    beta_u: Tensor,
    beta_a: Tensor,
    inverse_temperature: Tensor,
    stride: int = 1,
    add_coordinates: bool = False,
) -> tuple[Tensor, Tensor]:
    """Route a map of matrix capsules to the parents whose windows cover them (Hinton et al., 2018).

    Child i votes `pose[i] @ weight[i,j]` for parent j. An M step fits a Gaussian to each parent's votes, weighted by
    assignment x child activation, and sets the parent's activation to
    `sigmoid(inverse_temperature[t] * (beta_a - mass * sum over the 16 entries of (beta_u + ln sigma)))`. An E step
    distributes each child over all parents, of every type and position, whose windows contain it. Gradients flow
    through all steps, images are independent, and sums accumulate in at least float32.

    Args:
        pose: Child poses `[B,H,W,T,4,4]`, for T child types.
        activation: Non-negative child activations `[B,H,W,T]`.
        weight: Transformation matrices `[KH,KW,T,J,4,4]`, for unpadded windows of KH x KW and J parent types.
        beta_u: Cost per unit of mass and pose entry `[J]`.
        beta_a: Activation bias `[J]`.
        inverse_temperature: One value for each M step `[S]`. S is the number of iterations.
        stride: Distance between neighboring windows.
        add_coordinates: Whether to add a child's row and column in its window, scaled to (0, 1), to entries (0,3) and
            (1,3) of its votes.

    Returns:
        The parent poses `[B,H',W',J,4,4]` and activations `[B,H',W',J]`, in the promoted dtype of `pose` and `weight`,
            where H' = (H - KH) // stride + 1 and W' = (W - KW) // stride + 1.

    Raises:
        LesionkitError: If a shape, dtype or device is invalid, or `stride` is below 1.
    """
    tensors = pose, activation, weight, beta_u, beta_a, inverse_temperature
    _check_inputs(tensors, stride)
    return EM_ROUTING.run(tensors, stride, add_coordinates)


def em_assignments(
    pose: Tensor,
    activation: Tensor,
    weight: Tensor,
    beta_u: Tensor,
    beta_a: Tensor,
    inverse_temperature: Tensor,
    stride: int = 1,
    add_coordinates: bool = False,
) -> Tensor:
    """Compute the assignments that the last M step of `em_routing` uses.

    Args:
        pose: Child poses `[B,H,W,T,4,4]`.
        activation: Non-negative child activations `[B,H,W,T]`.
        weight: Transformation matrices `[KH,KW,T,J,4,4]`.
        beta_u: Cost per unit of mass and pose entry `[J]`.
        beta_a: Activation bias `[J]`.
        inverse_temperature: One value for each M step `[S]`.
        stride: Distance between neighboring windows.
        add_coordinates: As in `em_routing`.

    Returns:
        Assignments `[B,H',W',KH,KW,T,J]`. Entry `[b,y,x,dy,dx,t,j]` is the fraction of the child of type t at
            (y * stride + dy, x * stride + dx) that is assigned to the parent of type j at (y, x). A child's assignments
            sum to 1 over all windows that contain it.
    """
    tensors = pose, activation, weight, beta_u, beta_a, inverse_temperature
    _check_inputs(tensors, stride)
    return reference.compute_routing(tensors, stride, add_coordinates)[2]


def _check_inputs(tensors: tuple[Tensor, ...], stride: int) -> None:
    names = "pose", "activation", "weight", "beta_u", "beta_a", "inverse_temperature"
    check_floats("em_routing", **dict(zip(names, tensors, strict=True)))
    pose, activation, weight, beta_u, beta_a, inverse_temperature = (list(tensor.shape) for tensor in tensors)
    if stride < 1:
        problem = f"`stride` must be >= 1, got {stride}"
    elif len(pose) != 6 or pose[4:] != [4, 4] or activation != pose[:4]:
        problem = f"`pose` must be [B,H,W,T,4,4] and `activation` [B,H,W,T], got {pose} and {activation}"
    elif len(weight) != 6 or weight[4:] != [4, 4] or weight[2] != pose[3] or 0 in weight:
        problem = f"for {pose[3]} child types, `weight` must be a non-empty [KH,KW,{pose[3]},J,4,4], got {weight}"
    elif weight[0] > pose[1] or weight[1] > pose[2]:
        problem = f"the window {weight[:2]} of `weight` exceeds the unpadded map {pose[1:3]}. Use a larger `pose`"
    elif beta_u != weight[3:4] or beta_a != weight[3:4]:
        problem = f"`beta_u` and `beta_a` must be [{weight[3]}], one value per parent type, got {beta_u} and {beta_a}"
    elif len(inverse_temperature) != 1 or inverse_temperature[0] < 1:
        problem = f"`inverse_temperature` must be [S] for S >= 1 iterations, got {inverse_temperature}"
    else:
        return
    raise LesionkitError(f"em_routing: {problem}.")
