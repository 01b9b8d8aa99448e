"""Image reconstruction from class capsules, a regularizer that makes the capsules encode their input."""

from torch import Tensor, nn


class ReconstructionDecoder(nn.Module):
    """A three-layer decoder of the selected classes' capsules (Sabour et al., 2017).

    Args:
        num_classes: Number of class capsules.
        capsule_size: Components per capsule, D.
        image_size: Height and width S of the reconstruction.
        channels: Channel count of the reconstruction.
    """

    def __init__(self, num_classes: int, capsule_size: int, image_size: int, channels: int = 3) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(num_classes * capsule_size, 512),
            nn.ReLU(),
            nn.Linear(512, 1024),
            nn.ReLU(),
            nn.Linear(1024, channels * image_size**2),
            nn.Sigmoid(),
            nn.Unflatten(1, (channels, image_size, image_size)),
        )

    def forward(self, capsules: Tensor, chosen: Tensor) -> Tensor:
        """Reconstruct the images.

        Args:
            capsules: Class capsules `[B,num_classes,D]`.
            chosen: 0/1 mask `[B,num_classes]` of the capsules to decode. The others are zeroed.

        Returns:
            Images `[B,channels,S,S]` in [0, 1].
        """
        return self.layers((capsules * chosen.unsqueeze(-1)).flatten(1))

    def loss(self, capsules: Tensor, chosen: Tensor, images: Tensor, weight: float = 0.0005) -> Tensor:
        """Compute the weighted reconstruction loss.

        Args:
            capsules: Class capsules `[B,num_classes,D]`.
            chosen: 0/1 mask `[B,num_classes]` of the capsules to decode.
            images: Target images `[B,channels,S,S]` in [0, 1].
            weight: Factor that keeps this loss from dominating the classification loss.

        Returns:
            A scalar: `weight` times the squared error, summed over pixels and averaged over channels and images.
        """
        return weight * (self(capsules, chosen).float() - images).square().sum((2, 3)).mean()
