"""The two networks in ordinary PyTorch. Each gives its features and its logits."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.work import Work


class CNN(nn.Module):
    def __init__(self, work: Work) -> None:
        super().__init__()
        channels, height, width = work.shape
        first, second, hidden, features = work.widths
        self.conv1 = nn.Conv2d(channels, first, 5)
        self.conv2 = nn.Conv2d(first, second, 5)
        self.fc1 = nn.Linear(second * ((height - 12) // 4) * ((width - 12) // 4), hidden)
        self.fc2 = nn.Linear(hidden, features)
        self.fc3 = nn.Linear(features, work.classes)
        self.feature_count = features

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        x = functional.max_pool2d(self.conv1(x).relu_(), 2)
        x = functional.max_pool2d(self.conv2(x).relu_(), 2)
        features = self.fc2(self.fc1(x.flatten(1)).relu_()).relu_()
        return features, self.fc3(features)


class ResNet18(nn.Module):
    """torchvision's, with a 3x3 stem and no pooling after it."""

    def __init__(self, work: Work) -> None:
        from torchvision.models import resnet18  # late, so that the CNN does not wait for it

        super().__init__()
        for name, layer in resnet18(num_classes=work.classes).named_children():
            self.add_module(name, layer)
        self.conv1 = nn.Conv2d(work.shape[0], 64, 3, padding=1, bias=False)
        self.feature_count = self.fc.in_features

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        x = self.bn1(self.conv1(x)).relu_()
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        features = self.avgpool(x).flatten(1)
        return features, self.fc(features)


def build(work: Work) -> nn.Module:
    torch.backends.cudnn.benchmark = True
    network = {"cnn": CNN, "resnet18": ResNet18}[work.model](work)
    network.load_state_dict(work.first_weights())
    return network.to(work.device)
