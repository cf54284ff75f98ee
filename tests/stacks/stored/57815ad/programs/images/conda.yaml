# The solver picks GPU builds on a node that has GPUs.
conda:
  channels: [conda-forge]
  dependencies: [pytorch, torchvision, scikit-learn]
