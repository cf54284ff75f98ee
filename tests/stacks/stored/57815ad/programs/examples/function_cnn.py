"""Trains a CNN on a machine that exists for this script alone. GPUPOOL_CLOUD=local rehearses it for nothing."""

import torch
from sklearn.datasets import load_digits
from torch import nn

import gpupool as gp


@gp.function(vm_type="g5.xlarge", region="us-west-2")
def fit(images, labels):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = nn.Sequential(nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 6 * 6, 10)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    for _ in range(40):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images.to(device)), labels.to(device)).backward()
        optimizer.step()
    return model  # it arrives on the CPU


if __name__ == "__main__":
    digits = load_digits()
    images, labels = torch.tensor(digits.images / 16).float().unsqueeze(1), torch.tensor(digits.target)
    accuracy = (fit(images, labels)(images).argmax(1) == labels).float().mean()
    print(f"Training accuracy: {accuracy:.0%}")
