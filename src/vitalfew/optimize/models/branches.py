"""An expression as the maximum of smooth branches, so that max, min and abs leave a subproblem smooth."""

import ast

from vitalfew.problem.expressions import ArrayNode, get_node_name


def negate_node(node: ast.expr) -> ast.expr:
    return ast.UnaryOp(ast.USub(), node)


def split_smooth_branches(node: ast.expr, sign: int = 1) -> list[ast.expr]:
    """Return scalar or vector trees whose largest element is `sign` · `node`."""
    match node:
        case ast.UnaryOp(ast.USub(), operand):
            return split_smooth_branches(operand, -sign)
        case ast.Call(ast.Name(function), arguments) if function == ("max" if sign > 0 else "min"):
            return [branch for argument in arguments for branch in split_smooth_branches(argument, sign)]
        case ast.Call(ast.Name("abs"), [argument]) if sign > 0:
            return split_smooth_branches(argument) + split_smooth_branches(argument, -1)
        case ast.BinOp(left, ast.Add() | ast.Sub() as op, right):
            left_branches, right_branches = (
                split_smooth_branches(left, sign),
                split_smooth_branches(right, sign if isinstance(op, ast.Add) else -sign),
            )
            # The maximum of a sum of two vectors is not the sum of their maxima.
            if _has_extremum(left) and _has_extremum(right):
                right_branches = [ast.Call(ast.Name("max"), right_branches, [])]
            return [
                ast.BinOp(left_branch, ast.Add(), right_branch)
                for left_branch in left_branches
                for right_branch in right_branches
            ]
        case ast.BinOp(left, ast.Mult() | ast.Div() as op, ast.Constant(int() | float()) as factor):
            return [ast.BinOp(branch, op, factor) for branch in split_smooth_branches(left, sign)]
        case ast.BinOp(ast.Constant(int() | float()) as factor, ast.Mult(), right):
            return [ast.BinOp(factor, ast.Mult(), branch) for branch in split_smooth_branches(right, sign)]
    return [node if sign > 0 else negate_node(node)]


def _has_extremum(node: ast.expr) -> bool:
    return any(
        isinstance(child, ast.Call) and get_node_name(child.func) in ("max", "min")
        for child in ast.walk(node)
    )


def is_affine(node: ast.expr) -> bool:
    match node:
        case ast.UnaryOp(ast.USub() | ast.UAdd(), operand):
            return is_affine(operand)
        case ast.BinOp(left, ast.Add() | ast.Sub(), right):
            return is_affine(left) and is_affine(right)
        case ast.BinOp(left, ast.Mult() | ast.Div(), ast.Constant()) | ast.BinOp(
            ast.Constant(), ast.Mult(), left
        ):
            return is_affine(left)
        case ast.Call(ast.Name("sum" | "mean"), parts) | ArrayNode(parts):
            return all(map(is_affine, parts))
    return isinstance(node, ast.Constant) or get_node_name(node) is not None
