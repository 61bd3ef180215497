"""Joining the Jacobians of several batches."""

import torch
from torch import Tensor

from laplacebnn.curvature.jacobians.blocks import Block, DenseBlock, Jacobian, LayerBlock


def outer_factors(block: Block) -> tuple[Tensor, Tensor] | None:
    """Return a [n, I] and g [n, K, O] if the block is their outer product, as a linear layer's is."""
    if isinstance(block, LayerBlock) and block.has_one_position:
        return block.a[:, 0], block.g[:, :, 0]
    return None


def concatenate_jacobians(jacobians: list[Jacobian]) -> Jacobian:
    """Join the rows of compact Jacobians. If their numbers of directions differ, each direction becomes a row."""
    if len(jacobians) == 1:
        return jacobians[0]
    same_count = len({jacobian.count for jacobian in jacobians}) == 1
    blocks: list[Block] = []
    for pieces in zip(*(jacobian.blocks for jacobian in jacobians)):
        indices = pieces[0].indices
        factors = [pair for pair in map(outer_factors, pieces) if pair]
        if not same_count:
            blocks.append(DenseBlock(indices, torch.cat([piece.dense().flatten(0, 1)[:, None] for piece in pieces])))
        elif len(factors) == len(pieces):
            a, g = map(torch.cat, zip(*factors))
            blocks.append(LayerBlock(indices, a[:, None], g[:, :, None]))
        else:
            blocks.append(DenseBlock(indices, torch.cat([piece.dense() for piece in pieces])))
    if same_count:
        return Jacobian(blocks, sum(jacobian.rows for jacobian in jacobians), jacobians[0].count)
    return Jacobian(blocks, sum(jacobian.rows * jacobian.count for jacobian in jacobians), 1)
