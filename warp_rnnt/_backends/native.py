"""The back end that runs a native library, CPU or GPU, on torch's memory and stream."""

from __future__ import annotations

import ctypes
from ctypes import byref

import torch
from torch import Tensor

from .abi import DTYPES, CBatch, CTile, call, current_stream
from .batch import GATHERED, Backend, Batch, Stages


class NativeStages(Stages):
    def __init__(self, library: ctypes.CDLL, batch: Batch, state: Tensor) -> None:
        labels, frames_lengths, labels_lengths, options = batch[:4]
        self.library = library
        self.batch = batch
        self.state = state
        self.device = state.device
        on_gpu = state.is_cuda
        # By position, in the order of the fields: keywords would double the time.
        self.c_batch = CBatch(
            current_stream(self.device.index) if on_gpu else None,
            labels.data_ptr(),
            frames_lengths.data_ptr(),
            labels_lengths.data_ptr(),
            state.data_ptr(),
            None,
            None,
            options.fastemit_lambda,
            options.delay_penalty,
            options.clamp,
            batch.negligible,
            self.device.index if on_gpu else 0,
            1 if on_gpu else torch.get_num_threads(),
            DTYPES[batch.dtype],
            frames_lengths.shape[0],
            batch.cells,
            batch.cells,
            batch.frames,
            labels.shape[-1],
            batch.width,
            batch.vocabulary,
            max(options.blank, 0),
            options.compact,
            labels.dim() == 1,
            options.blank == GATHERED,
            options.from_logits,
            options.allow_blank_label,
            options.zero_infinity,
            batch.for_gradient,
            labels.dtype == torch.int64,
            frames_lengths.dtype == torch.int64,
            labels_lengths.dtype == torch.int64,
        )

    def call(self, name: str, *arguments: object) -> None:
        call(self.library, name, self.device, byref(self.c_batch), *arguments)

    def prepare(self) -> Tensor:
        self.costs = self.state.new_empty(self.c_batch.utterances)
        self.c_batch.costs = self.costs.data_ptr()
        self.call("wrnnt_prepare")
        self.arcs = self.state.new_empty(4 * self.c_batch.slots)
        self.c_batch.arcs = self.arcs.data_ptr()
        return self.costs

    def weigh(self, scores: Tensor, first: int = 0) -> None:
        columns = scores.shape[-1]
        rows = scores.numel() // columns
        tile = CTile(scores.data_ptr(), None, None, None, 0, first, rows, columns)
        self.call("wrnnt_weigh", byref(tile))

    def sweep(self) -> Tensor:
        self.call("wrnnt_sweep")
        del self.arcs
        return self.costs

    def gradient(
        self, scores: Tensor, out: Tensor, incoming: Tensor, cells: Tensor | None = None
    ) -> None:
        columns = out.shape[-1]
        tile = CTile(
            scores.data_ptr(),
            out.data_ptr(),
            incoming.data_ptr(),
            None if cells is None else cells.data_ptr(),
            incoming.stride(0),
            0,
            out.numel() // columns,
            columns,
        )
        self.call("wrnnt_gradient", byref(tile))


class NativeBackend(Backend):
    def __init__(self, library: ctypes.CDLL) -> None:
        library.wrnnt_status_text.restype = ctypes.c_char_p
        self.library = library

    def stages(self, batch: Batch, state: Tensor) -> NativeStages:
        return NativeStages(self.library, batch, state)
