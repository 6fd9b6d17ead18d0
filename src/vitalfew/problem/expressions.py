"""Arithmetic and comparisons on named columns, interpreted from a syntax tree and never executed as code."""

import ast
import keyword
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from copy import copy
from functools import cached_property, partial, reduce
from itertools import islice
from typing import Any, NamedTuple

from vitalfew.utils.errors import InputError, format_unknown_name

# The name of the NumPy function that implements each operator and each function.
OPERATORS: dict[type, str] = {
    ast.Add: "add", ast.Sub: "subtract", ast.Mult: "multiply", ast.Div: "divide", ast.Pow: "float_power",
    ast.Mod: "mod", ast.FloorDiv: "floor_divide", ast.USub: "negative", ast.UAdd: "positive",
    ast.Lt: "less", ast.LtE: "less_equal", ast.Gt: "greater", ast.GtE: "greater_equal",
    ast.Eq: "equal", ast.NotEq: "not_equal", ast.And: "logical_and", ast.Or: "logical_or",
    ast.Not: "logical_not",
}  # fmt: skip
FUNCTIONS = {
    **{name: name for name in ("abs", "sqrt", "exp", "log", "log10", "log2", "floor", "ceil", "sign")},
    **{name: name for name in ("isnan", "sin", "cos", "tan", "sinh", "cosh", "tanh", "radians", "degrees")},
    **{name: name for name in ("real", "imag", "angle")},
    **{f"a{name}": f"arc{name}" for name in ("sin", "cos", "tan")},
}
# These reduce over all their arguments, and over the elements of a vector.
REDUCTIONS = ("min", "max", "sum", "mean")
CONSTANTS = {"pi": 3.141592653589793}
# The Python keywords that keep their meaning in an expression. Any other is an ordinary name.
LANGUAGE_KEYWORDS = ("and", "or", "not", "True", "False")
MAX_TEXT_LENGTH = 2_000
# The limit on a syntax tree after its arrays and derived inputs are expanded.
MAX_NODE_COUNT = 200_000
# A string literal, a name in backticks, or a bare identifier.
_TOKEN_PATTERN = re.compile(r"""'[^']*'|"[^"]*"|`(?P<quoted>[^`]+)`|(?<![\w.])(?P<bare>[^\W\d]\w*)""")


class ArrayNode(ast.List):
    """An array variable, expanded to its elements. The parser never produces this node."""


class VectorConstant(ast.Constant):
    """A constant vector, such as measurements. The parser never produces this node."""

    def __init__(self, value: Any = ()) -> None:
        super().__init__(value)


class _Instruction(NamedTuple):
    """One step of a compiled expression. It looks up `name` if it has no `operation`."""

    name: str
    # The indices of the earlier instructions whose results are the operation's arguments.
    operand_indices: tuple[int, ...]
    operation: Callable[..., Any] | None


def get_node_name(node: ast.AST) -> str | None:
    """Return the column name that `node` refers to, such as `x` or `T[-1]`, or None for any other node."""
    match node:
        case ast.Name(name):
            return name
        case ast.Subscript(ast.Name(base), ast.Constant(int(index))):
            return f"{base}[{index}]"
        case ast.Subscript(ast.Name(base), ast.UnaryOp(ast.USub(), ast.Constant(int(index)))):
            return f"{base}[-{index}]"
    return None


def resolve_negative_index(name: str, columns: Iterable[str]) -> list[str]:
    """Return the column that a `name` such as `T[-2]` denotes, and the vector's last column.

    The last column is needed to resolve the index again. The result is empty for any other `name`.
    """
    match = re.fullmatch(r"(.+)\[-(\d+)\]", name)
    if not match:
        return []
    prefix = f"{match[1]}["
    subscripts = (column[len(prefix) : -1] for column in columns if column.startswith(prefix))
    last_index = max((int(subscript) for subscript in subscripts if subscript.isdigit()), default=0)
    return [f"{prefix}{last_index + 1 - int(match[2])}]", f"{prefix}{last_index}]"]


def is_string_constant(node: ast.AST) -> bool:
    return isinstance(node, ast.Constant) and isinstance(node.value, str)


class Expression:
    """A parsed and validated expression over named columns.

    Parameters
    ----------
    text : str
        The source. A name that is not an identifier goes in backticks: `` `lift (N)` / drag ``.

    Attributes
    ----------
    tree : ast.expr
    names : list of str
        The distinct names that the expression reads, in order of appearance.
    """

    def __init__(self, text: str) -> None:
        self.text = text
        self._escaped_names: dict[str, str] = {}
        if len(text) > MAX_TEXT_LENGTH:
            raise InputError(
                f"An expression may have at most {MAX_TEXT_LENGTH:,} characters, not {len(text):,}."
            )
        source = _TOKEN_PATTERN.sub(self._escape_name, " ".join(text.splitlines())).strip()
        try:
            self.tree = ast.parse(source, mode="eval").body
            for node in ast.walk(self.tree):
                if isinstance(node, ast.Name):
                    node.id = self._escaped_names.get(node.id, node.id)
            self.names = list(dict.fromkeys(self._collect_names(self.tree)))
        except SyntaxError, RecursionError, MemoryError:
            raise self._build_syntax_error() from None

    def __getstate__(self) -> dict[str, Any]:
        """Omit the compiled instructions: they cannot be pickled, and a copy may get another tree."""
        return {key: value for key, value in vars(self).items() if key != "_instructions"}

    def check_names(self, available: Iterable[str]) -> None:
        """Raise `InputError` for a name that is not in `available`, an element of it, or a constant."""
        valid_names = list(available)
        base_names = {name.partition("[")[0] for name in valid_names}
        for name in self.names:
            if name not in valid_names and name.partition("[")[0] not in base_names and name not in CONSTANTS:
                raise InputError(f"In '{self.text}': {format_unknown_name('name', name, valid_names)}")

    def check_string_operands(self, values: Mapping[str, Iterable[Any]], *, is_numeric: bool = False) -> None:
        """Raise `InputError` for arithmetic on a name that has a string among its `values`.

        With `is_numeric`, the expression itself or each side of its comparison must be a number too.
        """
        numeric_operands = [self.tree] if is_numeric else []
        for node in ast.walk(self.tree):
            match node:
                case ast.BoolOp() | ast.UnaryOp(ast.Not()) | ArrayNode():
                    pass
                case ast.Compare(ops=operators):
                    is_equality = all(isinstance(operator, ast.Eq | ast.NotEq) for operator in operators)
                    allows_strings = is_equality and not (is_numeric and node is self.tree)
                    if not (allows_strings or any(map(is_string_constant, _get_operands(node)))):
                        numeric_operands += _get_operands(node)
                case _:
                    numeric_operands += _get_operands(node)
        for operand in numeric_operands:
            for element in operand.elts if isinstance(operand, ArrayNode) else [operand]:
                name = get_node_name(element) or ""
                if strings := [value for value in values.get(name, ()) if isinstance(value, str)]:
                    raise InputError(
                        f"'{self.text}' does arithmetic on {name}, but its value {strings[0]!r} is not a "
                        f"number. A comparison gives 1 or 0, as in 2.5 * ({name} == {strings[0]!r})."
                    )

    def with_tree(self, tree: ast.expr) -> Expression:
        """Return an expression for `tree` that keeps this `text` for its error messages."""
        if next(islice(ast.walk(tree), MAX_NODE_COUNT, None), None):
            raise InputError(
                f"'{self.text}' is too long: it has over {MAX_NODE_COUNT:,} nodes once its derived inputs "
                "are expanded."
            )
        expression = copy(self)
        expression.tree = tree
        expression.names = list(dict.fromkeys(self._collect_names(tree)))
        return expression

    def substitute_names(self, substitutions: Mapping[str, ast.expr]) -> Expression:
        """Return a copy in which each name in `substitutions` is replaced by its tree."""
        tree = _rewrite_tree(self.tree, lambda node: substitutions.get(get_node_name(node) or ""))
        return self.with_tree(tree)

    def split_by_element(self) -> list[Expression] | None:
        """Return one expression for each array element, or None if no array lies outside a reduction."""
        sizes: set[int] = set()

        def select_element(index: int, node: ast.expr) -> ast.expr | None:
            if isinstance(node, ArrayNode):
                sizes.add(len(node.elts))
                return node.elts[index]
            is_reduction = isinstance(node, ast.Call) and get_node_name(node.func) in REDUCTIONS
            return node if is_reduction else None

        # The first pass only collects the sizes.
        _rewrite_tree(self.tree, partial(select_element, 0))
        if not sizes:
            return None
        if len(sizes) > 1:
            raise InputError(f"'{self.text}' combines arrays of different sizes: {sorted(sizes)}.")
        trees = [_rewrite_tree(self.tree, partial(select_element, index)) for index in range(max(sizes))]
        return [self.with_tree(tree) for tree in trees]

    def evaluate(self, columns: Mapping[str, Any]) -> Any:
        """Return the value at each row of `columns`. A vector-valued result raises `InputError`."""
        values = self.evaluate_vector(columns)
        if values.shape[-1] > 1:
            name = next((name for name in self.names if name not in {*columns, *CONSTANTS}), "x")
            raise InputError(
                f"In '{self.text}', {name} is a vector. Use one element, as in {name}[0], "
                "or min, max, sum or mean."
            )
        return values[..., 0]

    def evaluate_vector(self, columns: Mapping[str, Any]) -> Any:
        """Return the values at `columns`, of shape (rows, vector elements). A scalar has one element."""
        import numpy as np

        try:
            with np.errstate(all="ignore"):
                results: list[Any] = []
                for name, operand_indices, operation in self._instructions:
                    if operation is None:
                        results.append(self._look_up(name, columns))
                    else:
                        results.append(operation(*[results[index] for index in operand_indices]))
                return results[-1]
        except TypeError, OverflowError:
            raise self._build_type_error(columns) from None
        except InputError:
            raise
        except ValueError:
            raise InputError(f"'{self.text}' combines vectors of different lengths.") from None

    def _escape_name(self, match: re.Match[str]) -> str:
        """Hide from Python's parser a name that it would reject, as `lambda`, or normalize, as `µ`."""
        identifier = match["bare"] or ""
        is_reserved = keyword.iskeyword(identifier) and identifier not in LANGUAGE_KEYWORDS
        if not match["quoted"] and not is_reserved and unicodedata.is_normalized("NFKC", identifier):
            return match[0]
        placeholder = f"_quoted_{len(self._escaped_names)}_"
        self._escaped_names[placeholder] = match["quoted"] or identifier
        return placeholder

    def _collect_names(self, node: ast.AST) -> list[str]:
        """Return the names under `node`, and reject all syntax that `_build_operation` does not handle."""
        if (name := get_node_name(node)) is not None:
            return [name]
        match node:
            case VectorConstant() | ast.Constant(int() | float() | str()) | ArrayNode() | ast.BoolOp():
                pass
            case ast.BinOp(op=ast.BitXor()):
                raise InputError(f"In '{self.text}', write a power as **, not ^.")
            case ast.BinOp(op=operator) | ast.UnaryOp(op=operator) if type(operator) in OPERATORS:
                pass
            case ast.Compare(ops=operators) if all(type(operator) in OPERATORS for operator in operators):
                pass
            case ast.Call(ast.Name(function), arguments, []):
                if function not in (*FUNCTIONS, *REDUCTIONS):
                    message = format_unknown_name("function", function, [*FUNCTIONS, *REDUCTIONS])
                    raise InputError(f"In '{self.text}': {message}")
                if not arguments or (function in FUNCTIONS and len(arguments) > 1):
                    raise InputError(
                        f"In '{self.text}', {function} has the wrong number of arguments: {len(arguments)}."
                    )
            case _:
                raise InputError(
                    f"In '{self.text}', '{ast.unparse(node)}' is not allowed. An expression holds names, "
                    "numbers, arithmetic, comparisons, and/or/not, and functions such as log and max."
                )
        return [name for operand in _get_operands(node) for name in self._collect_names(operand)]

    def _build_syntax_error(self) -> InputError:
        sentences = [f"Cannot read '{self.text}'."]
        if re.search(r"(?<![<>=!])=(?!=)", self.text):
            sentences.append("Compare with ==.")
        if "if" in self._escaped_names.values():
            sentences.append("For a condition, multiply by a comparison.")
        sentences.append("Put names with spaces or signs in `backticks`.")
        return InputError(" ".join(sentences))

    def _build_type_error(self, columns: Mapping[str, Any]) -> InputError:
        import numpy as np

        values = {name: np.ravel(columns[name]).tolist() for name in self.names if name in columns}
        try:
            self.check_string_operands(values)
        except InputError as error:
            return error
        return InputError(f"'{self.text}' does arithmetic on something that is not a number.")

    def _look_up(self, name: str, columns: Mapping[str, Any]) -> Any:
        """Return the values of `name` in `columns`, of shape (rows, vector elements)."""
        import numpy as np

        if name not in columns and (resolved := resolve_negative_index(name, columns)):
            name = resolved[0]
        if name in columns:
            return _to_array(columns[name])[..., None]
        if name in CONSTANTS:
            return _to_array(CONSTANTS[name])[..., None]
        base_name = name.rpartition("[")[0]
        # A vector is stored as a scalar column if it has one element, or if it is NaN in every row so far.
        if base_name in columns and (
            name == f"{base_name}[0]" or np.all(columns[base_name] != columns[base_name])
        ):
            return np.asarray(columns[base_name])[..., None]
        elements: list[Any] = []
        while (element_name := f"{name}[{len(elements)}]") in columns:
            elements.append(columns[element_name])
        if not elements:
            # The elements may have labels in place of indices.
            elements = [columns[key] for key in columns if key.startswith(f"{name}[")]
        if not elements:
            raise InputError(f"In '{self.text}': {format_unknown_name('name', name, columns)}")
        return np.stack(np.broadcast_arrays(*map(_to_array, elements)), axis=-1)

    @cached_property
    def _instructions(self) -> list[_Instruction]:
        """The tree in evaluation order without repeated subexpressions, as optimizers evaluate it often."""
        instructions: list[_Instruction] = []
        index_by_key: dict[Any, int] = {}

        def compile_node(node: ast.AST) -> int:
            name = get_node_name(node)
            operand_indices = tuple(map(compile_node, _get_operands(node))) if name is None else ()
            key = name or (_get_operation_key(node), operand_indices)
            if key not in index_by_key:
                index_by_key[key] = len(instructions)
                operation = _build_operation(node) if name is None else None
                instructions.append(_Instruction(name or "", operand_indices, operation))
            return index_by_key[key]

        compile_node(self.tree)
        return instructions


def _to_array(values: Any) -> Any:
    """Convert `values` to an array. Choices have dtype object, which NumPy's functions need as numbers."""
    import numpy as np

    array = np.asarray(values)
    if array.dtype.kind == "O" and not any(isinstance(value, str) for value in array.flat):
        return np.array(array.tolist())
    return array


def _compare_values(comparison: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
    # Choices may mix strings and numbers, which NumPy compares only as Python objects.
    if "U" in (left.dtype.kind, right.dtype.kind):
        left, right = left.astype(object), right.astype(object)
    return comparison(left, right)


def _get_operands(node: ast.AST) -> list[ast.expr]:
    match node:
        case ArrayNode():
            return node.elts
        case ast.BinOp(left, _, right):
            return [left, right]
        case ast.UnaryOp(_, operand):
            return [operand]
        case ast.BoolOp(_, operands) | ast.Call(_, operands):
            return operands
        case ast.Compare(left, _, comparators):
            return [left, *comparators]
    return []


def _get_operation_key(node: ast.AST) -> Any:
    """Return a hashable key that distinguishes `node` from other nodes with the same operands."""
    match node:
        case VectorConstant():
            return id(node)
        case ast.Constant(constant):
            return repr(constant)
        case ast.BinOp(op=operator) | ast.UnaryOp(op=operator) | ast.BoolOp(op=operator):
            return type(operator)
        case ast.Compare(ops=operators):
            return tuple(map(type, operators))
        case ast.Call(ast.Name(function)):
            return function
    return ArrayNode


def _build_operation(node: ast.AST) -> Callable[..., Any]:
    """Return the function that maps the values of the operands of `node` to the value of `node`."""
    import numpy as np

    def concatenate_elements(*values: Any) -> Any:
        row_shapes = {value.shape[:-1] for value in values}
        if len(row_shapes) > 1:
            row_shape = np.broadcast_shapes(*row_shapes)
            values = tuple(np.broadcast_to(value, (*row_shape, value.shape[-1])) for value in values)
        return np.concatenate(values, axis=-1)

    def get_ufunc(operator: ast.AST) -> Any:
        return getattr(np, OPERATORS[type(operator)])

    match node:
        case VectorConstant():
            return partial(np.array, node.value)
        case ast.Constant(constant):
            return partial(np.array, [float(constant) if type(constant) is int else constant])
        case ArrayNode():
            return concatenate_elements
        case ast.BoolOp(operator):
            return lambda *values: reduce(get_ufunc(operator), values)
        case ast.UnaryOp(ast.Not()):
            return np.logical_not
        case ast.BinOp(op=operator) | ast.UnaryOp(op=operator):
            ufunc = get_ufunc(operator)
            # Operands become floats, since integers could overflow and booleans would not add.
            return lambda *values: ufunc(
                *[value if value.dtype.kind == "f" else np.multiply(value, 1.0) for value in values]
            )
        case ast.Compare(ops=operators):
            comparisons = list(map(get_ufunc, operators))
            return lambda *sides: reduce(
                np.logical_and, map(_compare_values, comparisons, sides, sides[1:], strict=False)
            )
        case ast.Call(ast.Name(function)) if function in FUNCTIONS:
            ufunc = getattr(np, FUNCTIONS[function])
            # On booleans, NumPy's functions work in half precision or not at all.
            return lambda value: ufunc(value.astype(float) if value.dtype.kind == "b" else value)
        case ast.Call(ast.Name(function)):
            reduction = getattr(np, function)
            return lambda *values: reduction(concatenate_elements(*values), axis=-1, keepdims=True)
    raise AssertionError(node)


def _rewrite_tree(node: ast.expr, get_replacement: Callable[[ast.expr], ast.expr | None]) -> ast.expr:
    """Return a copy of `node`, replacing from the root down each subtree that has a replacement."""
    if (replacement := get_replacement(node)) is not None:
        return replacement
    if get_node_name(node) is not None:
        return node
    node = copy(node)
    for field, value in ast.iter_fields(node):
        if isinstance(value, ast.expr) and field != "func":
            setattr(node, field, _rewrite_tree(value, get_replacement))
        elif isinstance(value, list) and field != "ops":
            setattr(node, field, [_rewrite_tree(child, get_replacement) for child in value])
    return node
