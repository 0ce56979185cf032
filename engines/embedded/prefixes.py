"""A radix tree of computed prefixes, which holds each shared token once and at most a budget of them.

A node is always used more recently than its children, so the least recently used node is a leaf.
"""

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from engines.embedded.memory import Row
from engines.protocol import Ints

Branches = dict[tuple[Hashable, int], "Node"]
"""Nodes by scope and first token."""


@dataclass(slots=True, eq=False)
class Node:
    tokens: Ints
    states: Tensor
    experts: Ints
    scope: Hashable
    siblings: Branches
    children: Branches = field(default_factory=dict)

    @property
    def key(self) -> tuple[Hashable, int]:
        return self.scope, int(self.tokens[0])


def shared_length(a: Ints, b: Ints) -> int:
    length = min(len(a), len(b))
    differences = np.flatnonzero(a[:length] != b[:length])
    return int(differences[0]) if len(differences) else length


class PrefixCache:
    def __init__(self, budget: int) -> None:
        self.used = 0
        self._budget = budget
        self._roots: Branches = {}
        self._by_age: OrderedDict[Node, None] = OrderedDict()

    def find(self, scope: Hashable, tokens: Ints) -> list[tuple[Node, int]]:
        """The nodes that spell the longest known prefix, each with the number of its tokens that belong to it."""
        path, branches = [], self._roots
        while len(tokens) and (node := branches.get((scope, int(tokens[0])))):
            length = shared_length(node.tokens, tokens)
            path.append((node, length))
            if length < len(node.tokens):
                break
            tokens, branches = tokens[length:], node.children
        return path

    def add(self, scope: Hashable, tokens: Ints, row: Row, experts: Ints) -> None:
        tokens = tokens[: self._budget]
        path = self.find(scope, tokens)
        nodes = [node for node, _ in path]
        known = sum(length for _, length in path)
        if known < len(tokens):
            if path and path[-1][1] < len(nodes[-1].tokens):
                nodes[-1] = _split(*path[-1])
            new = slice(known, len(tokens))
            siblings = nodes[-1].children if nodes else self._roots
            leaf = Node(tokens[new].copy(), row.read(known, len(tokens)), experts[new].copy(), scope, siblings)
            siblings[leaf.key] = leaf
            nodes.append(leaf)
            self.used += len(leaf.tokens)
        for node in reversed(nodes):
            self._by_age[node] = None
            self._by_age.move_to_end(node)
        while self.used > self._budget:
            oldest, _ = self._by_age.popitem(last=False)
            del oldest.siblings[oldest.key]
            self.used -= len(oldest.tokens)

    def clear(self) -> None:
        # Nodes and their branches refer to each other, and the memory should not wait for the garbage collector.
        for node in self._by_age:
            node.siblings.clear()
        self._by_age.clear()
        self.used = 0


def _split(node: Node, length: int) -> Node:
    """Give the node's first tokens to a new parent. Both get copies, so that evicting one frees its memory."""
    head, tail = slice(length), slice(length, None)
    parent = Node(
        node.tokens[head].copy(), node.states[head].clone(), node.experts[head].copy(), node.scope, node.siblings
    )
    node.tokens, node.states, node.experts = (
        node.tokens[tail].copy(),
        node.states[tail].clone(),
        node.experts[tail].copy(),
    )
    node.siblings = parent.children
    parent.siblings[parent.key] = parent
    parent.children[node.key] = node
    return parent
