"""A second-order optimizer takes the forward pass, so Lightning leaves the step to us.

Run: python second_order_lightning.py
"""

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import ravine


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 1))
        self.automatic_optimization = False

    def training_step(self, batch):
        def closure():
            outputs = self.net(batch[0])
            return nn.functional.mse_loss(outputs, batch[1]), outputs

        self.optimizers().step(closure=closure)

    def configure_optimizers(self):
        return ravine.optim.HessianFree(self.parameters())


def main():
    torch.manual_seed(0)
    model, x = Regression(), torch.linspace(-3, 3, 128)[:, None]
    trainer = lightning.Trainer(max_epochs=30, logger=False, enable_checkpointing=False)
    trainer.fit(model, DataLoader(TensorDataset(x, x.sin()), batch_size=128))
    return nn.functional.mse_loss(model.net(x), x.sin()).item()


if __name__ == "__main__":
    print(f"loss {main():.2g}")
