"""The network: ResNet-18 to stride 16, a neck that widens its view, and DetectNet_v2's two heads."""

from __future__ import annotations

from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

_NECK = 128
_IMAGENET_STD = (0.229, 0.224, 0.225)


def _normed(inputs: int, outputs: int, kernel: int, stride: int = 1, dilation: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, (kernel - 1) // 2 * dilation, dilation, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        super().__init__()
        self.conv1, self.bn1 = _normed(inputs, outputs, 3, stride)
        self.conv2, self.bn2 = _normed(outputs, outputs, 3)
        self.downsample = _normed(inputs, outputs, 1, stride) if stride > 1 else nn.Sequential()

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(self.bn2(self.conv2(torch.relu(self.bn1(self.conv1(x))))) + self.downsample(x))


class _Backbone(nn.Module):
    """Its layers are named as in timm's checkpoint."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.bn1 = _normed(3, 64, 7, 2)
        self.pool = nn.MaxPool2d(3, 2, 1)
        self.layer1 = nn.Sequential(_Block(64, 64), _Block(64, 64))
        self.layer2 = nn.Sequential(_Block(64, 128, 2), _Block(128, 128))
        self.layer3 = nn.Sequential(_Block(128, 256, 2), _Block(256, 256))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        fine = self.layer2(self.layer1(self.pool(torch.relu(self.bn1(self.conv1(x))))))
        return fine, self.layer3(fine)

    def load_imagenet(self, path: Path) -> None:
        weights = {name: tensor.float() for name, tensor in load_file(path).items()}
        # The input is plain RGB/255: ImageNet's deviation goes into the weights, and batch norm takes up its mean.
        weights["conv1.weight"] /= torch.tensor(_IMAGENET_STD).view(3, 1, 1)
        self.load_state_dict({name: weights[name] for name in self.state_dict()})


class _Residual(nn.Module):
    def __init__(self, dilation: int) -> None:
        super().__init__()
        self.branch = _normed(_NECK, _NECK, 3, dilation=dilation)

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(self.branch(x) + x)


class DetectNet(nn.Module):
    """The input's sides must be multiples of 32."""

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.backbone = _Backbone()
        self.detail = _normed(128, _NECK, 2, 2)
        self.lateral = _normed(256, _NECK, 1)
        # A detour at stride 32 sees large objects whole, while each padding stays under its kernel's size, for a DLA.
        self.down = _normed(_NECK, _NECK, 3, 2)
        self.context = nn.Sequential(*(_Residual(2) for _ in range(3)))
        self.up = nn.Sequential(nn.ConvTranspose2d(_NECK, _NECK, 2, 2, bias=False), nn.BatchNorm2d(_NECK))
        self.refine = nn.Sequential(*(_Residual(1) for _ in range(3)))
        self.coverage = self._head(classes, bias=-4.6)
        self.boxes = self._head(4 * classes, bias=0.7)

    @staticmethod
    def _head(channels: int, bias: float) -> nn.Conv2d:
        head = nn.Conv2d(_NECK, channels, 1)
        head.load_state_dict({"weight": torch.randn_like(head.weight) * 0.003, "bias": torch.full([channels], bias)})
        return head

    def features(self, pixels: Tensor) -> Tensor:
        fine, coarse = self.backbone(pixels)
        near = torch.relu(self.lateral(coarse) + self.detail(fine))
        far = self.up(self.context(torch.relu(self.down(near))))
        features: Tensor = self.refine(torch.relu(far + near))
        return features

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        features = self.features(pixels)
        return torch.sigmoid(self.coverage(features)), self.boxes(features)
