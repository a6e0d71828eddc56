"""The same FedAvg work through fedbeat, a bare loop, pfl and Flower. See docs/performance.md."""
