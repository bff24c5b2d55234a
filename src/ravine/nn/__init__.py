"""Recurrent layers: one scan over time, and a small cell for each model."""

from ravine.nn.echo_state import echo_state_
from ravine.nn.layers import GRU, LSTM, MLSTM, MRNN, RNN
from ravine.nn.reroute import scanned
from ravine.nn.scan import Product

__all__ = ["GRU", "LSTM", "MLSTM", "MRNN", "RNN", "Product", "echo_state_", "scanned"]
