"""The loop: trainer, server, clients, messages, checkpoints and transports."""
