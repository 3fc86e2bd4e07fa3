"""A quick comparison of a set of kernels with plain PyTorch, for machines that no test has run on."""

import torch

from outsize.backend.kernels.base import AttentionMetadata, Kernels, ScoreParams


def check_kernels(kernels: Kernels, device: torch.device) -> dict[str, bool]:
    generator = torch.Generator().manual_seed(0)

    def draw(dtype: torch.dtype, *shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator).to(device, dtype)

    def close(got: torch.Tensor, wanted: torch.Tensor) -> bool:
        return bool((got.float() - wanted).abs().max() <= 0.02 * wanted.abs().max())

    results = {"matmul": True, "attention": True}
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        for num_tokens in (1, 50):
            x, weight, out = (
                draw(dtype, num_tokens, 600),
                draw(dtype, 130, 600),
                draw(dtype, num_tokens, 130),
            )
            kernels.matmul(x, kernels.prepare(weight), out, None, False)
            results["matmul"] &= close(out, x.float() @ weight.float().T)

            queries, keys, values = (
                draw(dtype, 2, num_tokens, 64),
                draw(dtype, 2, 128, 64),
                draw(dtype, 2, 128, 64),
            )
            last = torch.arange(128 - num_tokens, 128, dtype=torch.int32)
            spans, pages = torch.tensor([0, num_tokens]).int(), torch.tensor([[0]]).int()
            out = kernels.attend(
                queries,
                keys,
                values,
                AttentionMetadata(0 * last, last, spans, pages, 7),
                ScoreParams(1 / 8),
            )
            scores = queries.float() @ keys.float().mT / 8
            scores.masked_fill_((torch.arange(128) > last[:, None]).to(device), -torch.inf)
            results["attention"] &= close(
                out, (scores.softmax(-1) @ values.float()).transpose(0, 1)
            )
    return results
