"""A convolutional network for scikit-learn's 8×8 digits.

It is a stock Lightning script, but for the two lines that name samestep. It needs the extras
`lightning` and `recipes`.
"""

import argparse

import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split
from torchmetrics.classification import MulticlassAccuracy

import samestep.lightning


class Classifier(L.LightningModule):
    def __init__(self, lr=3e-3):
        super().__init__()
        self.save_hyperparameters()
        features = nn.Conv2d(1, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2)
        self.net = nn.Sequential(*features, nn.Flatten(), nn.Dropout(0.2), nn.Linear(288, 10))
        self.accuracy = MulticlassAccuracy(10, average="micro")

    def training_step(self, batch):
        images, labels = batch
        loss = F.cross_entropy(self.net(images), labels)
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch):
        images, labels = batch
        self.accuracy.update(self.net(images), labels)
        self.log("accuracy", self.accuracy, prog_bar=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), self.hparams.lr)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--out", default="runs/lightning")
parser.add_argument("--epochs", default=5, type=int)
parser.add_argument("--devices", default=1, type=int, help="processes for Lightning to start")
options = parser.parse_args()

L.seed_everything(0)
pixels, digits = load_digits(return_X_y=True)
data = TensorDataset(torch.tensor(pixels).float().view(-1, 1, 8, 8) / 16, torch.tensor(digits))
train, test = random_split(data, [0.8, 0.2])
trainer = L.Trainer(
    strategy=samestep.lightning.Strategy(lanes=4),
    devices=options.devices,
    max_epochs=options.epochs,
    default_root_dir=options.out,
    log_every_n_steps=10,
    callbacks=[ModelCheckpoint(options.out, save_last=True, enable_version_counter=False)],
)
loaders = DataLoader(train, batch_size=16, shuffle=True), DataLoader(test, batch_size=64)
trainer.fit(Classifier(), *loaders, ckpt_path="last")
