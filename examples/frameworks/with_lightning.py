"""Lightning takes a first-order optimizer as it is. Run: python with_lightning.py"""

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from ravine import optim


class Regression(lightning.LightningModule):
    def __init__(self, optimizer=optim.AdamW):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 1))
        self.optimizer = optimizer

    def training_step(self, batch):
        x, y = batch
        return nn.functional.mse_loss(self.net(x), y)

    def configure_optimizers(self):
        optimizer = self.optimizer(self.parameters(), lr=0.03)
        return [optimizer], [optim.lr_scheduler.ExponentialLR(optimizer, 0.95)]


def train(model, epochs=20, checkpoint=None):
    x = 6 * torch.rand(128, 1, generator=torch.Generator().manual_seed(0)) - 3
    batches = DataLoader(TensorDataset(x, x.sin()), batch_size=32)
    trainer = lightning.Trainer(
        max_epochs=epochs, gradient_clip_val=1.0, logger=False, enable_checkpointing=False
    )
    trainer.fit(model, batches, ckpt_path=checkpoint)
    return trainer, nn.functional.mse_loss(model.net(x), x.sin()).item()


if __name__ == "__main__":
    print(f"loss {train(Regression())[1]:.4f}")
