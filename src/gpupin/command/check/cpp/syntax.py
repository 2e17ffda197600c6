"""Parse one function at a time with tree-sitter, so that a parse error cannot spread to other functions."""

import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import tree_sitter_cuda
from tree_sitter import Language, Node, Parser

_PARSER = Parser(Language(tree_sitter_cuda.language()))
_UNKNOWN_TO_GRAMMAR = re.compile(r"__(?:restrict|device|host)__")
_OF_A_NAME = (
    *("qualified_identifier", "template_function", "template_method", "template_type", "dependent_name"),
    *("field_expression", "dependent_type"),
)


class Parameter(NamedTuple):
    type: str
    name: str


class Use(NamedTuple):
    """One use of a name: the node that covers its qualifiers and template arguments, and that node's ancestors."""

    node: Node
    above: Sequence[Node]  # the nearest last


class Tree:
    def __init__(self, text: str) -> None:
        self.text = text
        parsable = _UNKNOWN_TO_GRAMMAR.sub(lambda word: " " * len(word[0]), text)
        self.root = _PARSER.parse(parsable.encode()).root_node
        self.path: list[Node] = [self.root]
        self._children = [self.root.children]

    def of(self, node: Node | None) -> str:
        return self.text[node.start_byte : node.end_byte] if node else ""

    def go_to(self, offset: int) -> Use:
        """Return the use of the name at `offset`, and leave `path` ending at that name's node.

        The path from the root is kept between calls, because Node.parent searches from the root every time.
        """
        path, children = self.path, self._children
        while len(path) > 1 and not path[-1].start_byte <= offset < path[-1].end_byte:
            del path[-1], children[-1]
        while index := bisect_right(children[-1], offset, key=lambda node: node.start_byte):
            path.append(children[-1][index - 1])
            children.append(path[-1].children)
        top = len(path) - 1
        while top > 1 and path[top - 1].type in _OF_A_NAME and _ends_with(path[top - 1], path[top]):
            top -= 1
        return Use(path[top], path[max(0, top - 40) : top])

    def parameters(self, node: Node | None) -> list[Parameter]:
        if node is None:
            return []
        found = []
        for child in node.named_children:
            declarator = name = child.child_by_field_name("declarator")
            while name and name.type != "identifier":
                name = name.child_by_field_name("declarator") or next(iter(name.named_children), None)
            kind = "".join(self.text[child.start_byte : name.start_byte if name else child.end_byte].split())
            if "variadic" in child.type:
                kind = "..."
            elif declarator and declarator.type == "array_declarator":
                kind += "*"
            found.append(Parameter(kind, self.of(name)))
        return [parameter for parameter in found if parameter.type != "void"]


def _ends_with(whole: Node, part: Node) -> bool:
    """Whether `part` is the final name in `whole`, and not its scope, its object or a template argument."""
    named = whole.child_by_field_name("name") or whole.child_by_field_name("field")
    return part == (named or whole.children[-1])


def descendants(node: Node, kind: str, depth: int) -> Iterator[Node]:
    """Yield the outermost nodes of type `kind`, in order, down to `depth` levels below `node`."""
    if node.type == kind:
        yield node
    elif depth:
        for child in node.named_children:
            yield from descendants(child, kind, depth - 1)
