import ast

import mlxq
from tests.support.commands import ROOT, python


def test_type_checkers_import_each_export_from_where_it_really_is():
    tree = ast.parse((ROOT / "mlxq/__init__.py").read_text())
    [block] = [node for node in tree.body if isinstance(node, ast.If)]
    exec(compile(ast.Module(block.body, []), "exports", "exec"), seen := {})
    assert {name: seen.get(name) for name in mlxq.__all__} == {
        k: getattr(mlxq, k) for k in mlxq.__all__
    }
    assert all(alias.asname == alias.name for node in block.body for alias in node.names)


def test_importing_it_loads_no_mlx():
    assert python("-c", "import sys, mlxq; print('mlx.core' in sys.modules)").stdout == "False\n"
