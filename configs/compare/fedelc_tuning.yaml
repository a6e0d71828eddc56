# The same two optimisers for FedELC, on its own kind of noise.
extends: fednoro_tuning.yaml
config: protocols/fedelc
