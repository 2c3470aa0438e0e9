"""Running someone else's model and leaving it, and torch, as they were."""

import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn


class BorrowedModel:
    """The state that every Classifier around one model shares: who may use it, and whether it is set up."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.is_set_up = False


_borrowed: WeakKeyDictionary[nn.Module, BorrowedModel] = WeakKeyDictionary()
_settings_lock = threading.RLock()  # torch's settings belong to the process, not to a thread


@contextmanager
def borrow(devices: Mapping[nn.Module, torch.device]) -> Iterator[None]:
    """Exclusive use of these models, in evaluation mode and with gradients available. It nests."""
    _keep_forks_alive()

    with ExitStack() as undo:
        # Every thread locks in one order, and before it locks the settings, so that none waits in a circle.
        for model in sorted(devices, key=id):
            undo.enter_context(_borrowed.setdefault(model, BorrowedModel()).lock)

        for model, device in devices.items():
            if not _borrowed[model].is_set_up:
                _set_up(model, device, undo)

        yield


@cache
def _keep_forks_alive() -> None:
    """OpenMP's threads are not forked. Once they have run, a child that asks for them waits for ever."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))


def _set_up(model: nn.Module, device: torch.device, undo: ExitStack) -> None:
    """Prepare the model and torch, and note in ``undo`` how to put each change back."""
    _borrowed[model].is_set_up = True
    undo.callback(setattr, _borrowed[model], "is_set_up", False)

    has_compiled_parts = False
    for module in model.modules():
        has_compiled_parts |= "_orig_mod" in module._modules or module._compiled_call_impl is not None
        if getattr(module, "training", False):  # a frozen TorchScript module has no mode
            module.training = False
            undo.callback(setattr, module, "training", True)

    if has_compiled_parts:
        undo.enter_context(_uncompiled())
    undo.enter_context(torch.inference_mode(False))
    undo.enter_context(torch.autocast(device.type, enabled=False))
    if device.type == "cuda":
        undo.enter_context(_full_precision())


@contextmanager
def _uncompiled() -> Iterator[None]:
    """Run the Python behind compiled parts, since compiled code passes over hooks that were added later."""
    with _settings_lock, torch.compiler.set_stance("force_eager"):
        yield


@contextmanager
def _full_precision() -> Iterator[None]:
    """Suspend TF32, whose three-digit products would move scores between batches and devices.

    Torch has an older and a newer set of switches, and reading an older one raises once the two disagree.
    So the older ones are used while they can be read, which keeps them readable for the model's own code.
    """
    with _settings_lock, ExitStack() as undo:
        _suspend_by_allow_tf32(undo)
        _suspend_by_fp32_precision(undo)
        yield


def _suspend_by_allow_tf32(undo: ExitStack) -> None:
    with suppress(RuntimeError):
        if torch.get_float32_matmul_precision() == "medium":  # allow_tf32 can only bring back "high"
            undo.callback(torch.set_float32_matmul_precision, "medium")

    backends: list[Any] = [torch.backends.cudnn, torch.backends.cuda.matmul]
    for backend in backends:
        with suppress(RuntimeError):
            if backend.allow_tf32:
                _override(backend, "allow_tf32", False, undo)


def _suspend_by_fp32_precision(undo: ExitStack) -> None:
    """From the general to the particular, so that a switch that only inherits TF32 is never written."""
    backends: Any = torch.backends
    if not hasattr(backends, "fp32_precision"):  # before torch 2.9
        return

    for level in (backends, backends.cudnn, backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul):
        if level.fp32_precision == "tf32":
            _override(level, "fp32_precision", "ieee", undo)


def _override(owner: Any, name: str, value: Any, undo: ExitStack) -> None:
    undo.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)
