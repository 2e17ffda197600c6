"""The weights of the pieces into which `gpupin.backward` has split a batch.

A piece's backward runs before the later pieces' counts are known. So it is weighted by its own count alone, and the
gradients are scaled once all pieces of all ranks are done. That is exact if every term of the loss wants those weights.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpupin.in_job.training.loss import accounts, tail
from gpupin.in_job.training.loss.accounts import ROWS, Account, Count, Fact, Role
from gpupin.in_job.training.loss.kinds import Node, Number, Operation, Own
from gpupin.in_job.training.loss.numbers import Meanings
from gpupin.in_job.training.loss.reading import Loss
from gpupin.in_job.training.loss.sites import Site, here

_CURES = "a smaller batch_size, with gradient accumulation", "activation checkpointing"


@dataclass
class _Term:
    site: Site
    count: float | None
    scales: list[tuple[int, int]]  # the position of each among the account's entries, and its power


class Piece(NamedTuple):
    account: Account
    terms: list[_Term]
    has_penalty: bool

    def own_weight(self, term: _Term) -> float:
        """What would make the term a plain sum."""
        scales = [
            self.account.values[position] ** -power
            for position, power in term.scales
            if self.account.values[position]
        ]
        return math.prod(scales) * (1 if term.count is None else term.count)


def read_piece(value: Tensor, meanings: Meanings) -> Piece:
    loss = Loss([value], [torch.ones_like(value)])
    if loss.objection:
        raise _refusal(loss.objection.site, loss.objection.why)
    (root,) = loss.roots
    account = loss.account(meanings, Fact.IS_CERTAIN)
    for name, count in account.counts.items():
        if name[0] == ROWS:
            account.counts[name] = Count(count.local, 0)  # the whole is the sum of all pieces
    terms = []
    for term in _terms(root, ()) if root else ():
        scales = [(loss.leaves.index(scale), scale.power) for scale in term.scales]
        terms.append(_Term(term.part.site, None if term.count is None else float(term.count), scales))
    if not terms:
        raise _refusal(here(), "the loss is not computed from the arguments that are split")
    return Piece(account, terms, any(entry.role is Role.SAME for entry in account.entries))


def _terms(node: Node, scales: tuple[Number, ...]) -> list[tail.Term]:
    if not node.share or not node.is_live:
        return []
    if (term := tail.as_one_term(node)) and not term.constants:
        term.scales += scales
        return [term]
    if isinstance(node, Operation) and node.name in tail.LINEAR:
        return [term for operand in node.operands for term in _terms(operand, scales)]
    if isinstance(node, Operation) and node.name in ("mul", "div"):
        numbers = [each for each in node.operands if isinstance(each, Number) and each.power]
        if numbers:
            return [term for operand in node.operands for term in _terms(operand, (*scales, numbers[0]))]
    raise _refusal(node.site, "the loss is no plain sum of means and sums over the samples")


def final_factor(pieces: Sequence[Piece], meanings: Meanings) -> float:
    """The factor from the sum of the pieces' gradients, each times its first term's own weight, to the batch's."""
    first = pieces[0]
    forms = {
        (tuple(term.site for term in piece.terms), tuple(entry.site for entry in piece.account.entries))
        for piece in pieces
    }
    if len(forms) > 1:
        raise _refusal(first.terms[0].site, "the pieces of the batch have different terms")
    all_accounts = [piece.account for piece in pieces]
    positions = [n for n, entry in enumerate(first.account.entries) if entry.role is Role.NUMBER]
    keys = accounts.numbered(first.account.entries[position].site.key for position in positions)
    values: dict[int, Any] = {}
    for position, key in zip(positions, keys, strict=True):
        column = [account.values[position] for account in all_accounts]
        value = meanings.resolve(key, first.account.entries[position], column, all_accounts, 0).value
        values[position] = column[0] if value is None else value

    def factor(number: int) -> float:
        counts = [piece.terms[number].count for piece in pieces]
        whole = 1 if counts[0] is None else sum(filter(None, counts)) or 1
        return float(
            math.prod(values[p] ** power for p, power in first.terms[number].scales if values[p]) / whole
        )

    weights = [
        [piece.own_weight(piece.terms[n]) * factor(n) for piece in pieces] for n in range(len(first.terms))
    ]
    for term, each in zip(first.terms, weights, strict=True):
        if not all(
            math.isclose(one, other, rel_tol=1e-6) for one, other in zip(each, weights[0], strict=True)
        ):
            raise _refusal(
                term.site,
                "the loss has terms with different counts, which need different weights for each piece",
            )
    if first.has_penalty and not math.isclose(sum(weights[0]), 1, rel_tol=1e-6):
        raise _refusal(first.terms[0].site, "a penalty beside a sum would count once for each piece")
    return factor(0)


def _refusal(site: Site, why: str) -> Exception:
    return Own(site, f"memory ran out, and the batch cannot be split, because {why}", _CURES).error()
