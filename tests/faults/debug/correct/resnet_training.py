"""A small residual network trains with batch norm, pooling, dropout and mixed precision."""

import torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)


def convolution(inputs, outputs, size, stride=1):
    layer = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs))


class Block(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.first = convolution(inputs, outputs, 3, stride)
        self.second = convolution(outputs, outputs, 3)
        self.shortcut = nn.Identity() if stride == 1 else convolution(inputs, outputs, 1, stride)

    def forward(self, images):
        result = self.second(self.first(images).relu_())
        result += self.shortcut(images)
        return result.relu_()


model = nn.Sequential(
    convolution(3, 8, 7, stride=2),
    nn.ReLU(inplace=True),
    nn.MaxPool2d(3, stride=2, padding=1),
    Block(8, 8, stride=1),
    Block(8, 16, stride=2),
    nn.AdaptiveAvgPool2d(1),
    nn.Flatten(),
    nn.Dropout(0.1),
    nn.Linear(16, 4),
).to(device, memory_format=torch.channels_last)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=1e-4)
images, labels = torch.randn(8, 3, 32, 32, device=device), torch.arange(8, device=device) % 4

losses = []
for step in range(16):
    optimizer.zero_grad()
    with torch.autocast(device, enabled=step >= 14):
        loss = nn.functional.cross_entropy(model(images), labels)
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
assert losses[-1] < losses[0]

with torch.no_grad():
    assert model.eval()(images).isfinite().all()
