"""Reads a kernel from text, by walking its syntax tree. Nothing is evaluated as code."""

import ast
import math
import operator
import warnings
from typing import Any

from gpukernel.kernels.base import Kernel
from gpukernel.kernels.catalogue import MAX_DEPTH, make

MAX_CHARACTERS = 100_000
MAX_KERNELS = 1000
MAX_RANGE = 10**6

_OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: operator.pow,
}


def parse(text: str) -> Kernel:
    """The kernel that an expression such as "0.5 * RBF(gamma=2) + Linear()" describes.

    `parse(repr(k))` equals k, unless k holds a function. Any fault raises a ValueError.
    """
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"A kernel expression may have {MAX_CHARACTERS:,} characters at most.")
    shown = repr(text if len(text) <= 60 else text[:57] + "...")
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text.strip(), mode="eval")
        kernel = _Reader().value(tree.body, 0)
    except SyntaxError as error:
        raise ValueError(f"Cannot read the kernel {shown}: {error.msg}.") from None
    except (RecursionError, MemoryError):
        raise ValueError(f"Cannot read the kernel {shown}: it is nested too deeply.") from None
    except ArithmeticError:
        raise ValueError(f"Cannot read the kernel {shown}: a number is out of range.") from None
    except (ValueError, TypeError) as error:
        raise ValueError(f"Cannot use the kernel {shown}. {error}") from None
    if not isinstance(kernel, Kernel):
        raise ValueError(f'{shown} is not a kernel. Write one such as "RBF(gamma=2) + Linear()".')
    return kernel


class _Reader:
    def __init__(self) -> None:
        self.kernels = self.ranged = 0

    def value(self, node: ast.expr, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise ValueError(f"It is nested more than {MAX_DEPTH} deep.")
        depth += 1
        match node:
            case ast.Constant(value=int() | float() | str() | None as value):
                return value
            case ast.Name(id="inf"):
                return math.inf
            case ast.Name(id=name):
                return self._call(name, [], {})
            case ast.List(elts=elements) | ast.Tuple(elts=elements):
                return [self.value(element, depth) for element in elements]
            case ast.UnaryOp(op=ast.USub() | ast.UAdd() as sign, operand=operand):
                number = self._operand(operand, depth)
                return -number if isinstance(sign, ast.USub) else number
            case ast.BinOp(left=left, op=sign, right=right) if type(sign) in _OPERATORS:
                a, b = self._operand(left, depth), self._operand(right, depth)
                if not (isinstance(a, Kernel) or isinstance(b, Kernel)):
                    a, b = float(a), float(b)  # Whole numbers could grow without bound.
                return _OPERATORS[type(sign)](a, b)
            case ast.Call(func=function, args=given, keywords=named) if all(k.arg for k in named):
                arguments = [self.value(argument, depth) for argument in given]
                keywords = {str(k.arg): self.value(k.value, depth) for k in named}
                if len(keywords) < len(named):
                    raise ValueError("A parameter is given twice.")
                if isinstance(function, ast.Name):
                    return self._call(function.id, arguments, keywords)
                if isinstance(function, ast.Attribute) and function.attr == "on":
                    kernel = self.value(function.value, depth)
                    return self._call("OnColumns", [kernel, *arguments], keywords)
        raise ValueError("It may hold only kernels' names, numbers, lists, + * / ** and .on().")

    def _operand(self, node: ast.expr, depth: int) -> Any:
        value = self.value(node, depth)
        if not isinstance(value, Kernel | int | float):
            raise ValueError("Arithmetic applies only to kernels and numbers.")
        return value

    def _call(self, name: str, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        if name == "slice" and not keywords:
            return slice(*arguments)
        if name == "range" and not keywords:
            self.ranged += len(columns := range(*arguments))
            if self.ranged > MAX_RANGE:
                raise ValueError(f"Its ranges hold more than {MAX_RANGE:,} columns. Use slice().")
            return columns
        self.kernels += 1
        if self.kernels > MAX_KERNELS:
            raise ValueError(f"It has more than {MAX_KERNELS:,} kernels.")
        return make(name, arguments, keywords)
