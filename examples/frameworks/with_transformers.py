"""Muon in Hugging Face's Trainer, on a tiny GPT-2 that counts. Run: python with_transformers.py"""

import tempfile

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

from ravine import optim


def tiny_model():
    sizes = {"vocab_size": 16, "n_positions": 8, "n_embd": 32, "n_layer": 1, "n_head": 2}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


def train(model, optimizer, folder, checkpoint=None):
    rows = [(start + torch.arange(8)) % 16 for start in range(16)]
    data = [{"input_ids": row, "labels": row} for row in rows]
    arguments = TrainingArguments(folder, max_steps=30, save_steps=15, report_to="none")
    # With no scheduler given, the Trainer adds its own.
    trainer = Trainer(model, arguments, train_dataset=data, optimizers=(optimizer, None))
    trainer.train(checkpoint)
    return trainer.evaluate(data)["eval_loss"]


if __name__ == "__main__":
    model = tiny_model()
    with tempfile.TemporaryDirectory() as folder:
        print(f"loss {train(model, optim.Muon(model, lr=0.02), folder):.4f}")
