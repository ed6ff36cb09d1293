"""Mirroring runs and reports to wandb."""
