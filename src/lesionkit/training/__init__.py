"""The training loop for every task, with its sampling, augmentation, schedule and checkpoints."""
