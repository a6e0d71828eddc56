from graphlib import TopologicalSorter

import grimp


def test_no_module_imports_itself_by_any_path():
    """Imports within functions and under TYPE_CHECKING count too."""
    graph = grimp.build_graph("fedbeat", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(TopologicalSorter(imports).static_order())) == len(imports)
