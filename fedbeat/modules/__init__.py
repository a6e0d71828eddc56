"""What a client computes: plain LightningModules that know nothing of federation."""
