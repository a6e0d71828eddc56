# The same methods on scikit-learn's digits at 40% instance-dependent noise. No download.
extends: fashion_mnist.yaml
data: {source: digits, samples_per_client: null}
settings:
  IID 40%: {data.noise.rate: 0.4}
