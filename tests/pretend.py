"""A pretend GPU: Apple's, the strictest. Values stay on the CPU, and each storage is tagged."""

import traceback
from contextlib import contextmanager

import torch
from lightning.fabric.accelerators import MPSAccelerator, mps
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from fedbeat import seeding
from fedbeat.federation.client.fit_loop import FitLoop

GPU, CPU = torch.device("mps", 0), torch.device("cpu")
# They return a value to the host, or a tensor whose shape the host must wait for.
WAITS = {
    *("item", "tolist", "cpu", "numpy", "__bool__", "__int__", "__float__", "__index__"),
    *("nonzero", "unique", "masked_select", "bincount", "tensor", "new_tensor", "equal"),
}
COPIES = {"copy_", "_foreach_copy_", "__set__", "_has_compatible_shallow_copy_type"}
INDEXING = {"__getitem__", "__setitem__", "index_put", "index_put_"}


def is_on_gpu(value):
    return isinstance(value, torch.Tensor) and hasattr(value.untyped_storage(), "is_on_gpu")


def names_gpu(value):
    return isinstance(value, str | torch.device) and str(value).startswith("mps")


class PretendGPU(TorchFunctionMode):
    """Collects in `faults` what would fail or stall on a real one."""

    def __init__(self):
        super().__init__()
        self.faults, self.in_step, self.steps, self.seeds = set(), False, 0, []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = func.__name__, dict(kwargs or {})
        if name == "__get__":
            return self._attribute(func, args[0])
        if name in ("device", "_parse_to"):
            return func(*args, **kwargs)
        if name in ("to", "cpu"):
            return self._moved(name, args, kwargs)
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        on_gpu = any(map(is_on_gpu, tensors))
        if on_gpu:
            self._check(name, tensors, kwargs)
        if kwargs.get("device") is not None:
            on_gpu, kwargs["device"] = names_gpu(kwargs["device"]), CPU
        if on_gpu and name in WAITS:
            self._wait(name)
        result = func(*args, **kwargs)
        return self._tagged(result) if on_gpu and name not in COPIES else result

    def fault(self, what):
        frames = [each for each in traceback.extract_stack() if "/fedbeat/" in each.filename]
        self.faults.add(f"{what} in {frames[-1].name}, line {frames[-1].lineno}")

    def _attribute(self, getter, tensor):
        if getter.__self__ is torch.Tensor.device and is_on_gpu(tensor):
            return GPU
        value = getter(tensor)
        return self._tagged(value) if is_on_gpu(tensor) else value

    def _moved(self, name, args, kwargs):
        tensor, copy = args[0], kwargs.pop("copy", False)
        device, dtype, non_blocking, layout = torch._C._nn._parse_to(
            *(["cpu"] if name == "cpu" else args[1:]), **kwargs
        )
        before = is_on_gpu(tensor)
        stays = device is None or any(map(is_on_gpu, args[1:]))
        after = before or device is not None if stays else names_gpu(device)
        if before != after:
            self._wait("a copy")
            if non_blocking:
                self.fault("a copy that races")
        options = {"memory_format": layout} if layout else {}
        moved = tensor.to(dtype or tensor.dtype, copy=copy or before != after, **options)
        return self._tagged(moved) if after else moved

    def _check(self, name, tensors, kwargs):
        on_cpu = [each for each in tensors if each.ndim and not is_on_gpu(each)]
        if name in INDEXING and is_on_gpu(tensors[0]):
            if on_cpu or any(each.dtype == torch.bool for each in tensors[1:]):
                self._wait("an index")
        elif name == "numpy" and not kwargs.get("force"):
            self.fault("numpy of a tensor on the device")
        elif on_cpu and name in COPIES:
            self._wait("a copy")
        elif on_cpu:
            self.fault(f"mixed devices for {name}")

    def _wait(self, cause):
        if self.in_step:
            self.fault(f"a wait for {cause}")

    def _tagged(self, result):
        for each in tree_leaves(result):
            if isinstance(each, torch.Tensor):
                each.untyped_storage().is_on_gpu = True
                if each.dtype == torch.float64:
                    self.fault("float64")
        return result


def as_apple_silicon(monkeypatch):
    monkeypatch.setattr("sys.platform", "darwin")
    monkeypatch.setattr(MPSAccelerator, "is_available", staticmethod(lambda: True))
    monkeypatch.setattr(mps, "_get_all_available_mps_gpus", lambda: [0])


@contextmanager
def pretend_gpu(monkeypatch):
    """Within it, `accelerator="mps"` works."""
    gpu, step, save = PretendGPU(), FitLoop._run_batch, torch.save

    def watched_step(*arguments):
        gpu.in_step, gpu.steps = True, gpu.steps + 1
        try:
            return step(*arguments)
        finally:
            gpu.in_step = False

    def watched_save(content, file):
        if any(map(is_on_gpu, tree_leaves(content))):
            gpu.fault("a device tensor in a file")
        save(content, file)

    as_apple_silicon(monkeypatch)
    monkeypatch.setattr(FitLoop, "_run_batch", watched_step)
    monkeypatch.setattr(torch, "save", watched_save)
    monkeypatch.setattr(seeding, "_GPU_BACKENDS", set())
    monkeypatch.setattr(torch.mps, "manual_seed", gpu.seeds.append)
    for name in ("get_rng_state", "set_rng_state"):
        monkeypatch.setattr(torch.mps, name, lambda *_: None)
    with gpu:
        yield gpu
