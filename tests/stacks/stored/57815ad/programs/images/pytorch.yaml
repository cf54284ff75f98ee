# PyTorch's wheels bring their own CUDA, so the node needs only its driver.
pip: [torch, transformers]
apt: [ffmpeg]
