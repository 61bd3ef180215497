import graphlib
import subprocess
import sys

import grimp


def test_importing_loads_no_heavy_extra_and_changes_no_setting():
    script = """
import sys, warnings, numpy, scipy.special, scipy.optimize, scipy.sparse.linalg, torch
def settings():
    return torch.get_default_dtype(), torch.get_num_threads(), torch.get_rng_state().tolist(), list(warnings.filters)
torch.set_num_threads(3)  # a count that the import would not choose
before = settings()
import laplacebnn
assert settings() == before
assert not {"sklearn", "matplotlib", "numba"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_no_files_import_each_other_in_a_circle():
    graph = grimp.build_graph("laplacebnn", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports)
