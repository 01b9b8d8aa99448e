"""The model registry, and one module per architecture with its config, loss and recipes."""

# Submodule attribute names, such as `trunk` and `normalise`, are state_dict keys, and config fields are `--set` keys,
# so runs store both. The order in which a constructor creates its layers determines the seeded weights.
