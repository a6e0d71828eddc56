"""Backbones: plain `nn.Module`s that map a batch to logits."""
